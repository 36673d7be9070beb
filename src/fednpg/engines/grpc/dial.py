"""A site's connection to the server, and the ways to find out why one has failed."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Lock

import grpc

from fednpg.engines.grpc import wire
from fednpg.engines.grpc.credentials import AUTHORITY, CERTIFICATE, KEY, Credentials
from fednpg.errors import InputError

_OPTIONS = (
    *wire.OPTIONS,
    ("grpc.enable_retries", 0),
    # Without this, a new channel inherits the last one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
)
# After any of these, it is no use to dial again.
_REFUSAL_CODES = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
)
_HANDSHAKE_SECONDS = 5


class NameTaken(InputError):
    """The site's name is in use. That may be by its own earlier process, which lost its power."""


class Connection:
    """A site's end of its stream to the server, which carries whole messages both ways.

    Attributes:
        assembler: What joins the server's frames into messages, and limits their size.
    """

    def __init__(self, channel: grpc.Channel) -> None:
        self.assembler = wire.Assembler(wire.MAX_GREETING_BYTES)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._sending = Lock()  # The frames of two threads' messages must not mix.
        join = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        self._incoming = join(iter(self._outbox.get, None))

    def send(self, message: bytes) -> None:
        """Queue a message for the server. Any thread may call this."""
        with self._sending:
            for frame in wire.frames(message):
                self.send_frame(frame)

    def send_frame(self, frame: bytes | None) -> None:
        """Queue one frame. None ends the site's side of the stream."""
        self._outbox.put(frame)

    def receive(self) -> bytes | None:
        """Wait for the server's next message, and return it, or None once the run has finished."""
        for frame in self._incoming:
            message = self.assembler.add(frame)
            if message is not None:
                return message
        return None

    def cancel(self) -> None:
        """Hang up at once. Any thread may call this."""
        self._incoming.cancel()


@contextmanager
def dial(address: str, credentials: Credentials, proxied: bool = False) -> Iterator[Connection]:
    """Yield a connection to the server, and turn gRPC's errors in the block into ours.

    A refusal becomes an `InputError`, and a failure that is worth another try a `ConnectionError`.

    Args:
        address: The server, as HOST:PORT.
        credentials: The site's key and certificates.
        proxied: Whether gRPC heeds the environment variables https_proxy and no_proxy.
    """
    options = (*_OPTIONS, ("grpc.enable_http_proxy", int(proxied)))
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.chain)
    with grpc.secure_channel(f"dns:///{address}", tls, options) as channel:
        stream = Connection(channel)
        try:
            yield stream
        except grpc.RpcError as error:
            raise _translated(error) from None
        finally:
            stream.send_frame(None)


def _translated(error: grpc.RpcError) -> Exception:
    # The text may come from the server, and is going to the user's terminal.
    details = "".join(filter(str.isprintable, error.details() or ""))
    if error.code() is grpc.StatusCode.ALREADY_EXISTS:
        return NameTaken(f"the server refused this site: {details}")
    if error.code() in _REFUSAL_CODES:
        return InputError(f"the server refused this site: {details}")
    return ConnectionError(details)


def tls_refusal(address: str, credentials: Credentials) -> str | None:
    """Try a TLS handshake with the server, and say which side refuses the other, if either does.

    To gRPC, a failed handshake looks like a server that is down.
    """
    host, port = wire.split_address(address)
    folder = credentials.folder
    context = _tls_context(credentials)
    try:
        plain = socket.create_connection((host, port), _HANDSHAKE_SECONDS)
        tls = context.wrap_socket(plain, server_hostname=host)
    except ssl.SSLCertVerificationError as error:
        cause = error.verify_message
        return f"the server's certificate is not trusted under {folder / AUTHORITY}: {cause}"
    except OSError:
        return None
    with tls:
        if not _hangs_up(tls):
            return None
    return (
        f"the server refused {folder / CERTIFICATE}: it is from another authority, "
        "has expired, or is not a site's"
    )


def _tls_context(credentials: Credentials) -> ssl.SSLContext:
    """Set Python's TLS up to shake hands as gRPC does."""
    folder = credentials.folder
    context = ssl.create_default_context(cafile=folder / AUTHORITY)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # gRPC is not strict either.
    context.load_cert_chain(folder / CERTIFICATE, folder / KEY)
    context.set_alpn_protocols(["h2"])
    return context


def _hangs_up(tls: ssl.SSLSocket) -> bool:
    """Tell whether the server ends a connection just after the handshake.

    In TLS 1.3 a server judges the client's certificate only then. If it accepts, it speaks first.
    """
    try:
        return not tls.recv(1)
    except TimeoutError:
        return False
    except OSError:
        return True
