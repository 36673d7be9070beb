"""A site's connection to the server, and why one failed."""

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
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the last one's back-off
)
_FINAL = (
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
)


class Taken(InputError):
    """The site's name is in use. That may be by its own earlier process, which lost its power."""


class Connection:
    def __init__(self, channel: grpc.Channel) -> None:
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        join = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        self._frames = join(iter(self._outbox.get, None))
        self._sending = Lock()  # two threads' frames must not mix
        self.assembler = wire.Assembler(wire.MAX_GREETING_BYTES)

    def send(self, message: bytes) -> None:
        with self._sending:
            for frame in wire.frames(message):
                self.send_frame(frame)

    def cancel(self) -> None:
        """From any thread."""
        self._frames.cancel()

    def send_frame(self, frame: bytes | None) -> None:
        """None ends our side of the stream."""
        self._outbox.put(frame)

    def receive(self) -> bytes | None:
        """The next message, or None once the run has finished."""
        for frame in self._frames:
            if (message := self.assembler.add(frame)) is not None:
                return message
        return None


@contextmanager
def dial(address: str, credentials: Credentials, proxied: bool = False) -> Iterator[Connection]:
    """Raises `InputError` for a refusal, and `ConnectionError` where another try may work.

    If `proxied`, gRPC heeds https_proxy and no_proxy.
    """
    options = (*_OPTIONS, ("grpc.enable_http_proxy", int(proxied)))
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.chain)
    with grpc.secure_channel(f"dns:///{address}", tls, options) as channel:
        stream = Connection(channel)
        try:
            yield stream
        except grpc.RpcError as error:
            details = "".join(filter(str.isprintable, error.details() or ""))
            if error.code() is grpc.StatusCode.ALREADY_EXISTS:
                raise Taken(f"the server refused this site: {details}") from None
            if error.code() in _FINAL:
                raise InputError(f"the server refused this site: {details}") from None
            raise ConnectionError(details) from None
        finally:
            stream.send_frame(None)


def tls_refusal(address: str, credentials: Credentials) -> str | None:
    """Why a TLS handshake fails, if one does. To gRPC, that looks like a server that is down."""
    host, port = wire.split_address(address)
    folder = credentials.folder
    context = ssl.create_default_context(cafile=folder / AUTHORITY)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # gRPC is not strict either
    context.load_cert_chain(folder / CERTIFICATE, folder / KEY)
    context.set_alpn_protocols(["h2"])
    try:
        tls = context.wrap_socket(socket.create_connection((host, port), 5), server_hostname=host)
    except ssl.SSLCertVerificationError as error:
        cause = error.verify_message
        return f"the server's certificate is not trusted under {folder / AUTHORITY}: {cause}"
    except OSError:
        return None
    # In TLS 1.3 the server judges our certificate only now. If it accepts, it speaks first.
    with tls:
        try:
            if tls.recv(1):
                return None
        except TimeoutError:
            return None
        except OSError:
            pass
    return (
        f"the server refused {folder / CERTIFICATE}: it is from another authority, "
        "has expired, or is not a site's"
    )
