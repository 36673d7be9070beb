"""The server's open port: which sites are let in, and a link to each one that is.

Everything here lives on one event loop. A site has one gRPC stream, which carries the server's
requests down and the site's replies up.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property
from typing import TypeAlias, cast

import grpc
from cryptography import x509

from fednpg.engines.grpc import wire
from fednpg.engines.grpc.conditions import how_to_consent
from fednpg.engines.grpc.credentials import Credentials, Revocations, name_of
from fednpg.engines.grpc.dial import NameTaken
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.cohort import Status
from fednpg.federation.messages import STAMP_BYTES
from fednpg.policy.spaces import Spaces

HELLO_SECONDS = 30.0  # A site that has connected must say hello within this time.
MAX_STRAYS = 16  # A site may send this many messages in a row that answer no open request.

_STOP_SECONDS = 2  # When the port closes, the sites' streams get this long to end.
_LONGEST_REFUSAL = 2000  # A refusal is cut to this many characters.

# Every `Ready` message starts with this: its stamp, and one byte for its kind.
_READY_PREFIX = wire.ready(0)[: STAMP_BYTES + 1]
# This follows the stamp in the reply of a site that has taken a post in.
_NOTED = messages.pack(b"", messages.Noted(b""))

Context: TypeAlias = "grpc.aio.ServicerContext"

log = logging.getLogger(__name__)


class Link:
    """The server's end of one site's stream.

    Attributes:
        name: The site's name, from its certificate.
        chain: The site's certificate, and then those of the authorities above it.
        hello: The site's greeting. It is set when the site is admitted.
        spaces: The spaces of the site's environment. They are set when the site is admitted.
        agent: Which agent the site is, or None until it is welcomed.
        assembler: What joins the site's frames into messages, and limits their size.
        ended: A future of why the site is refused, or of None if it is simply let go.
    """

    def __init__(self, name: str, chain: Sequence[x509.Certificate], context: Context) -> None:
        self.name = name
        self.chain = chain
        self.hello: wire.Hello
        self.spaces: Spaces
        self.agent: int | None = None
        self.assembler = wire.Assembler(wire.MAX_GREETING_BYTES)
        self.ended: asyncio.Future[str | None] = asyncio.Future()

        self._context = context
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._owed_reply: asyncio.Future[bytes | None] | None = None
        # A stamp starts each request, and the reply to that request repeats it.
        self._recent_stamps: deque[bytes] = deque(maxlen=MAX_STRAYS)

        # These two are for a site that samples at its own pace.
        self._buffer_level = Status.EMPTY
        self._reply_to_post: asyncio.Future[bytes | None] | None = None

    @cached_property
    def outline(self) -> str:
        """A text that is the same for all sites with the same spaces."""
        return repr(self.spaces.outline)

    @property
    def has_ended(self) -> bool:
        """Whether the site has left, or has been sent away."""
        return self.ended.done()

    @property
    def busy(self) -> bool:
        """Whether the site owes a reply, other than to a post. It is not asked again until then."""
        return self._owed_reply is not None and self._owed_reply is not self._reply_to_post

    @property
    def status(self) -> Status:
        """Where a site that samples at its own pace stands."""
        if self.has_ended:
            return Status.GONE
        if self._reply_to_post is None:
            return self._buffer_level
        if not self._reply_to_post.done():
            return Status.BUSY
        reply = self._reply_to_post.result()
        if reply is not None and reply.endswith(_NOTED):
            return self._buffer_level
        return Status.OUT_OF_SYNC

    def send(self, message: bytes) -> None:
        """Queue a message for the site."""
        self._outbox.put_nowait(message)

    def ask(self, request: bytes) -> "asyncio.Future[bytes | None]":
        """Send a request, and return a future of the reply, or of None if the stream ends first."""
        self._recent_stamps.append(request[:STAMP_BYTES])
        self._owed_reply = asyncio.Future()
        self.send(request)
        return self._owed_reply

    def post(self, request: bytes) -> None:
        """Send a request whose reply nobody waits for. The reply shows in `status`."""
        self._reply_to_post = self.ask(request)

    def end(self, refusal: str | None = None) -> None:
        """End the link. A site that is told a `refusal` gives up, and any other may dial again."""
        if not self.has_ended:
            self.ended.set_result(refusal)
            self._deliver(None)

    async def receive(self) -> bytes | None:
        """Return the site's next whole message, or None if its stream has ended."""
        while True:
            frame = await self._context.read()
            if not isinstance(frame, bytes):  # gRPC marks the end with an object of its own.
                return None
            message = self.assembler.add(frame)
            if message is not None:
                return message

    async def read_replies(self) -> None:
        """Take in the site's messages, and end the link when they end or break the protocol."""
        strays = 0
        try:
            while True:
                message = await self.receive()
                if message is None:
                    return
                was_owed = self._take_in(message)
                strays = 0 if was_owed else strays + 1
                if strays > MAX_STRAYS:
                    raise InputError(f"it sent over {MAX_STRAYS} messages that nobody asked for")
        except InputError as error:
            self.end(str(error))
        finally:
            self.end()

    async def write_requests(self) -> None:
        """Send the queued messages as they come, and end the link if that fails."""
        try:
            while True:
                message = await self._outbox.get()
                for frame in wire.frames(message):
                    await self._context.write(frame)
        finally:
            self.end()

    def _take_in(self, message: bytes) -> bool:
        """Act on a message from the site, and tell whether it was the reply that the site owed."""
        if message.startswith(_READY_PREFIX):
            ready = cast(messages.Ready, messages.unpack(message))
            self._buffer_level = Status(ready.level)
            return False
        if self._owed_reply is None:
            return False
        # A repeat of an earlier reply is dropped. A stamp that we never sent goes on to the server,
        # which refuses it.
        stamp = message[:STAMP_BYTES]
        if stamp != self._recent_stamps[-1] and stamp in self._recent_stamps:
            return False
        self._deliver(message)
        return True

    def _deliver(self, reply: bytes | None) -> None:
        if self._owed_reply is not None:
            self._owed_reply.set_result(reply)
            self._owed_reply = None


class Hub:
    """The gRPC server, which admits sites and keeps a `Link` to each.

    Args:
        credentials: The server's key and certificates.
        places: How many sites the federation has room for.

    Attributes:
        revocations: The certificates that are no longer accepted.
    """

    def __init__(self, credentials: Credentials, places: int) -> None:
        self.revocations = Revocations(credentials)
        self._credentials = credentials
        self._places = places
        self._links: dict[str, Link] = {}  # Each is under its site's name.
        self._spaces: Spaces | None = None  # Until they are fixed, sites with any spaces may wait.
        self._finished = False
        self._server: grpc.aio.Server | None = None

    async def listen(self, address: str) -> None:
        """Open the port at HOST:PORT, to sites that have a certificate from our authority."""
        wire.split_address(address)  # This refuses a malformed address.
        methods = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._join)}
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(wire.SERVICE, methods)],
            options=[*wire.OPTIONS, ("grpc.so_reuseport", 0), ("grpc.max_concurrent_streams", 1)],
        )
        tls = grpc.ssl_server_credentials(
            [(self._credentials.key, self._credentials.chain)],
            self._credentials.authority,
            require_client_auth=True,
        )
        try:
            self._server.add_secure_port(address, tls)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {address}: it is in use, or not this machine's"
            ) from None
        await self._server.start()

    async def stop(self, finished: bool) -> None:
        """Close the port. The sites exit if the run has `finished`, and otherwise keep dialling."""
        self._finished = finished
        for link in list(self._links.values()):
            link.end()
        if self._server is not None:
            await self._server.stop(grace=_STOP_SECONDS)

    def open_links(self) -> list[Link]:
        """Return the links of the sites that are connected now."""
        return [link for link in list(self._links.values()) if not link.has_ended]

    def largest_group(self) -> list[Link]:
        """Return the links of the largest group of connected sites that have the same spaces."""
        links = self.open_links()
        sizes = Counter(link.outline for link in links)
        largest = max(sizes, key=lambda outline: sizes[outline], default=None)
        return [link for link in links if link.outline == largest]

    def fix_spaces(self, spaces: Spaces) -> None:
        """Refuse every site that has other spaces than these, now and from now on."""
        self._spaces = spaces
        for link in self._links.values():
            fault = self._spaces_fault(link)
            if fault:
                link.end(fault)

    def check_certificates(self) -> None:
        """Refuse every connected site whose certificate has since been revoked or has expired."""
        self.revocations.refresh()
        for link in self._links.values():
            fault = self.revocations.fault(link.chain)
            if fault:
                link.end(fault)

    async def _join(self, _: object, context: Context) -> None:
        """Handle one site's stream, from its start to its end.

        The stream's last status tells the site what to do next. It dials again after UNAVAILABLE,
        and for a while after ALREADY_EXISTS. It exits after PERMISSION_DENIED, and after OK, which
        gRPC sends when this returns.
        """
        certificate, shown = _peer_certificates(context)
        # The whole subject stands in for the name of a certificate that has no usable one.
        name = certificate.subject.rfc4514_string()
        refusal = None
        try:
            name = name_of(certificate)
            link = Link(name, self.revocations.chain(certificate, shown), context)
            await self._admit(link)
            refusal = await self._serve(link)
        except NameTaken as error:
            log.warning("site %r must wait: %s", name, error)
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, str(error))
        except InputError as error:
            refusal = str(error)

        if refusal:
            # A refusal may quote what the site sent.
            refusal = "".join(filter(str.isprintable, refusal[:_LONGEST_REFUSAL]))
            log.warning("site %r is refused: %s", name, refusal)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal)
        if not self._finished:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server let the connection go")

    async def _admit(self, link: Link) -> None:
        """Read a site's greeting and add its link, or raise `InputError` to refuse the site."""
        self.revocations.refresh()
        fault = self.revocations.fault(link.chain)
        if fault:
            raise InputError(fault)

        link.hello = await _receive_hello(link)
        link.spaces = Spaces.from_description(link.hello.spaces)
        fault = self._spaces_fault(link)
        if fault:
            raise InputError(fault)
        if link.hello.min_sites > self._places:
            asked = f"it has --min-sites of {link.hello.min_sites}"
            raise InputError(f"{asked}, but {how_to_consent(self._places)}")
        self._add(link)

    def _add(self, link: Link) -> None:
        """Add a link, if there is room for it or it replaces an earlier one of the same process."""
        alike = sum(other.outline == link.outline for other in self._links.values())
        earlier = self._links.get(link.name)
        if earlier is not None:
            if earlier.hello.process != link.hello.process:
                raise NameTaken("a site with this name is already connected")
            earlier.end()
        elif alike >= self._places:
            raise InputError(f"all {self._places} places in the federation are taken")

        if self._links and not alike:
            text = "site %r has %.900s, unlike those before it; the larger group will stay"
            log.warning(text, link.name, link.spaces)
        self._links[link.name] = link
        text = "site %r joined: %d of %d are connected"
        log.info(text, link.name, len(self._links), self._places)

    def _spaces_fault(self, link: Link) -> str | None:
        """Say how a site's spaces differ from the federation's, or return None if they may stay."""
        if self._spaces is None or self._spaces == link.spaces:
            return None
        return f"it has {link.spaces!s:.900}, but the federation has {self._spaces!s:.900}"

    async def _serve(self, link: Link) -> str | None:
        """Carry a link's messages until it ends, and return why the site is refused, if it is."""
        tasks = [
            asyncio.create_task(link.read_replies()),
            asyncio.create_task(link.write_requests()),
        ]
        try:
            return await asyncio.shield(link.ended)
        finally:
            # This also runs when gRPC cancels the handler, because the site has hung up.
            link.end()
            self._remove(link)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _remove(self, link: Link) -> None:
        """Forget a link that has ended, unless its site has replaced it already."""
        if self._links.get(link.name) is not link:
            return
        del self._links[link.name]
        refusal = link.ended.result()
        if not self._finished and not refusal:
            text = "site %r left: %d of %d are connected"
            log.warning(text, link.name, len(self._links), self._places)


def _peer_certificates(context: Context) -> tuple[x509.Certificate, list[x509.Certificate]]:
    """Return a site's own certificate, and the chain that it showed in the TLS handshake."""
    peer = context.auth_context()
    certificate = x509.load_pem_x509_certificate(peer["x509_pem_cert"][0])
    # gRPC leaves this entry out if the site showed no certificate but its own.
    chain = b"".join(peer.get("x509_pem_cert_chain", ()))
    shown = x509.load_pem_x509_certificates(chain) if chain else []
    return certificate, shown


async def _receive_hello(link: Link) -> wire.Hello:
    try:
        async with asyncio.timeout(HELLO_SECONDS):
            message = await link.receive()
    except TimeoutError:
        raise InputError(f"it said nothing for {HELLO_SECONDS:g} s") from None
    return wire.Hello.unpack(message or b"")
