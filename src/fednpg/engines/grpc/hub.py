"""The open port: who is let in, and the links to those who are. It lives on one event loop."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias, cast

import grpc
from cryptography import x509

from fednpg.engines.grpc import wire
from fednpg.engines.grpc.conditions import consent
from fednpg.engines.grpc.credentials import Credentials, Revocations, name_of
from fednpg.engines.grpc.dial import Taken
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.cohort import Status
from fednpg.federation.messages import STAMP_BYTES
from fednpg.policy.spaces import Spaces

HELLO_SECONDS = 30.0
MAX_STRAYS = 16  # messages in a row that answer no open request
_READY = wire.ready(0)[:-2]  # all but the level
_NOTED = messages.pack(b"", messages.Noted(b""))

Context: TypeAlias = "grpc.aio.ServicerContext"

log = logging.getLogger(__name__)


class Link:
    """The server's end of one site's stream."""

    def __init__(self, name: str, chain: Sequence[x509.Certificate], context: Context) -> None:
        """`chain` is the site's certificate, then those of the authorities above it."""
        self.name, self.chain, self._context = name, chain, context
        self.hello: wire.Hello  # these two are set when the site is admitted
        self.spaces: Spaces
        self.agent: int | None = None  # set when the site is welcomed
        self.assembler = wire.Assembler(wire.MAX_GREETING_BYTES)
        # Its result is why the site is refused, or None when it is simply let go.
        self.ended: asyncio.Future[str | None] = asyncio.Future()
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._reply: asyncio.Future[bytes | None] | None = None
        self.level = Status.EMPTY  # of its steps, if it samples at its own pace
        self._post: asyncio.Future[bytes | None] | None = None  # its reply to the last
        self._stamps: deque[bytes] = deque(maxlen=MAX_STRAYS)

    @cached_property
    def outline(self) -> str:
        """The same for the same spaces."""
        return repr(self.spaces.outline)

    @property
    def busy(self) -> bool:
        """Whether a reply is owed. A late site is not asked again until it replies."""
        return self._reply is not None and self._reply is not self._post

    @property
    def status(self) -> Status:
        if self.ended.done():
            return Status.GONE
        if self._post is None:
            return self.level
        if not self._post.done():
            return Status.BUSY
        return self.level if (self._post.result() or b"").endswith(_NOTED) else Status.OUT_OF_SYNC

    def post(self, request: bytes) -> None:
        self._post = self.ask(request)

    def send(self, message: bytes) -> None:
        self._outbox.put_nowait(message)

    def ask(self, request: bytes) -> "asyncio.Future[bytes | None]":
        """The reply, or None if the stream ends first."""
        self._stamps.append(request[:STAMP_BYTES])
        self._reply = asyncio.Future()
        self.send(request)
        return self._reply

    def end(self, refusal: str | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(refusal)
            self._resolve(None)

    async def receive(self) -> bytes | None:
        while isinstance(frame := await self._context.read(), bytes):
            if (message := self.assembler.add(frame)) is not None:
                return message
        return None

    async def read_replies(self) -> None:
        strays = 0
        try:
            while (message := await self.receive()) is not None:
                stamp = message[:STAMP_BYTES]
                # A repeat of an earlier reply is dropped. A stamp that we never sent goes on to
                # the server, which refuses it.
                if message.startswith(_READY):
                    self.level = Status(cast(messages.Ready, messages.unpack(message)).level)
                elif self._reply and (stamp == self._stamps[-1] or stamp not in self._stamps):
                    strays = -1
                    self._resolve(message)
                if (strays := strays + 1) > MAX_STRAYS:
                    raise InputError(f"it sent over {MAX_STRAYS} messages that nobody asked for")
        except InputError as error:
            self.end(str(error))
        finally:
            self.end()

    async def write_requests(self) -> None:
        try:
            while True:
                for frame in wire.frames(await self._outbox.get()):
                    await self._context.write(frame)
        finally:
            self.end()

    def _resolve(self, reply: bytes | None) -> None:
        if self._reply is not None:
            self._reply.set_result(reply)
            self._reply = None


class Hub:
    def __init__(self, credentials: Credentials, places: int) -> None:
        self._credentials, self._places = credentials, places
        self.revocations = Revocations(credentials)
        self.links: dict[str, Link] = {}
        self._spaces: Spaces | None = None  # until they are fixed, sites with any may wait
        self._finished = False
        self._server: grpc.aio.Server | None = None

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
        self.revocations.refresh()
        for link in self.links.values():
            if fault := self.revocations.fault(link.chain):
                link.end(fault)

    async def _join(self, _: object, context: Context) -> None:
        peer = context.auth_context()
        certificate = x509.load_pem_x509_certificate(peer["x509_pem_cert"][0])
        above = b"".join(peer.get("x509_pem_cert_chain", ()))  # absent if it showed no others
        shown = x509.load_pem_x509_certificates(above) if above else []
        name, refusal = certificate.subject.rfc4514_string(), None
        try:
            name = name_of(certificate)
            link = Link(name, self.revocations.chain(certificate, shown), context)
            await self._admit(link)
            refusal = await self._serve(link)
        except Taken as error:
            log.warning("site %r must wait: %s", name, error)
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, str(error))
        except InputError as error:
            refusal = str(error)
        if refusal:
            refusal = "".join(filter(str.isprintable, refusal[:2000]))
            log.warning("site %r is refused: %s", name, refusal)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal)
        if not self._finished:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server let the connection go")

    async def _admit(self, link: Link) -> None:
        self.revocations.refresh()
        if fault := self.revocations.fault(link.chain):
            raise InputError(fault)
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                hello = wire.Hello.unpack(await link.receive() or b"")
        except TimeoutError:
            raise InputError(f"it said nothing for {HELLO_SECONDS:g} s") from None
        link.spaces, link.hello = Spaces.from_description(hello.spaces), hello
        if fault := self._misfit(link):
            raise InputError(fault)
        if hello.min_sites > self._places:
            asked = f"it has --min-sites of {hello.min_sites}"
            raise InputError(f"{asked}, but {consent(self._places)}")
        alike = [it for it in self.links.values() if it.outline == link.outline]
        if (earlier := self.links.get(link.name)) is not None:
            if earlier.hello.process != hello.process:
                raise Taken("a site with this name is already connected")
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
                    text = "site %r left: %d of %d are connected"
                    log.warning(text, link.name, len(self.links), self._places)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
