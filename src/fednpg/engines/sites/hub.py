"""The open port: who is let in, and the links to those who are. It lives on one event loop."""

import asyncio
import logging
from collections import Counter
from typing import Any

import grpc
from cryptography import x509

from fednpg.engines.sites import wire
from fednpg.engines.sites.credentials import Credentials, name_of
from fednpg.engines.sites.link import Link
from fednpg.engines.sites.revocations import Revocations
from fednpg.errors import InputError
from fednpg.policy.spaces import Spaces

HELLO_SECONDS = 30.0

log = logging.getLogger(__name__)


class Hub:
    def __init__(self, credentials: Credentials, places: int) -> None:
        self._credentials, self._places = credentials, places
        self._revocations = Revocations(credentials)
        self.links: dict[str, Link] = {}
        self._spaces: Spaces | None = None  # until they are fixed, sites with any may wait
        self._finished = False
        self._server: Any = None

    async def listen(self, address: str) -> None:
        wire.split_address(address)
        credentials = self._credentials
        handler = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._join)}
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(wire.SERVICE, handler)],
            options=[*wire.OPTIONS, ("grpc.so_reuseport", 0), ("grpc.max_concurrent_streams", 1)],
        )
        tls = grpc.ssl_server_credentials(
            [(credentials.key, credentials.chain)], credentials.authority, require_client_auth=True
        )
        try:
            self._server.add_secure_port(address, tls)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {address}: it is in use, or not this machine's"
            ) from None
        await self._server.start()

    async def stop(self, finished: bool) -> None:
        """Sites exit when the run has finished. Otherwise they keep dialling."""
        self._finished = finished
        for link in list(self.links.values()):
            link.end()
        if self._server is not None:
            await self._server.stop(grace=2)

    def largest_group(self) -> list[Link]:
        """Of sites with the same spaces."""
        links = [link for link in self.links.values() if not link.ended.done()]
        sizes = Counter(link.outline for link in links)
        largest = max(sizes, key=sizes.__getitem__, default=None)
        return [link for link in links if link.outline == largest]

    def fix_spaces(self, spaces: Spaces) -> None:
        self._spaces = spaces
        for link in self.links.values():
            if fault := self._misfit(link):
                link.end(fault)

    def check_certificates(self) -> None:
        self._revocations.refresh()
        for link in self.links.values():
            if fault := self._revocations.fault(link.chain):
                link.end(fault)

    async def _join(self, _: Any, context: Any) -> None:
        peer = context.auth_context()
        certificate = x509.load_pem_x509_certificate(peer["x509_pem_cert"][0])
        above = b"".join(peer.get("x509_pem_cert_chain", ()))  # absent if it showed no others
        shown = x509.load_pem_x509_certificates(above) if above else []
        name, refusal = certificate.subject.rfc4514_string(), None
        try:
            name = name_of(certificate)
            link = Link(name, self._revocations.chain(certificate, shown), context)
            await self._admit(link)
            refusal = await self._serve(link)
        except InputError as error:
            refusal = str(error)
        if refusal:
            refusal = "".join(filter(str.isprintable, refusal[:2000]))
            log.warning("site %r is refused: %s", name, refusal)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal)
        if not self._finished:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server let the connection go")

    async def _admit(self, link: Link) -> None:
        self._revocations.refresh()
        if fault := self._revocations.fault(link.chain):
            raise InputError(fault)
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                hello = wire.Hello.unpack(await link.receive() or b"")
        except TimeoutError:
            raise InputError(f"it said nothing for {HELLO_SECONDS:g} s") from None
        link.spaces, link.hello = Spaces.from_description(hello.spaces), hello
        if fault := self._misfit(link):
            raise InputError(fault)
        alike = [it for it in self.links.values() if it.outline == link.outline]
        if (earlier := self.links.get(link.name)) is not None:
            if earlier.hello.process != hello.process:
                raise InputError("a site with this name is already connected")
            earlier.end()
        elif len(alike) >= self._places:
            raise InputError(f"all {self._places} places in the federation are taken")
        if self.links and not alike:
            text = "site %r has %.900s, unlike those before it; the larger group will stay"
            log.warning(text, link.name, link.spaces)
        self.links[link.name] = link
        log.info("site %r joined: %d of %d are connected", link.name, len(self.links), self._places)

    def _misfit(self, link: Link) -> str | None:
        if self._spaces in (None, link.spaces):
            return None
        return f"it has {link.spaces!s:.900}, but the federation has {self._spaces!s:.900}"

    async def _serve(self, link: Link) -> str | None:
        tasks = [asyncio.create_task(work) for work in (link.read_replies(), link.write_requests())]
        try:
            return await asyncio.shield(link.ended)
        finally:  # also when gRPC cancels us, because the site hung up
            link.end()
            if self.links.get(link.name) is link:
                del self.links[link.name]
                if not self._finished and not link.ended.result():
                    log.warning(
                        "site %r left: %d of %d are connected",
                        link.name,
                        len(self.links),
                        self._places,
                    )
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
