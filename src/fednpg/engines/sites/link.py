"""The server's end of one site's stream. It lives on the hub's event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cryptography import x509

from fednpg.engines.sites import wire
from fednpg.errors import InputError
from fednpg.federation.messages import STAMP_BYTES
from fednpg.policy.spaces import Spaces

MAX_STRAYS = 16  # messages in a row that answer no open request


class Link:
    def __init__(self, name: str, chain: Sequence[x509.Certificate], context: Any) -> None:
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
        self._stamps: deque[bytes] = deque(maxlen=MAX_STRAYS)

    @cached_property
    def outline(self) -> str:
        """The same for the same spaces."""
        return repr(self.spaces.outline)

    @property
    def busy(self) -> bool:
        """Whether a reply is owed. A late site is not asked again until it replies."""
        return self._reply is not None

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
                if self.busy and (stamp == self._stamps[-1] or stamp not in self._stamps):
                    strays = 0
                    self._resolve(message)
                elif (strays := strays + 1) > MAX_STRAYS:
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
