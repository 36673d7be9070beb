"""A TCP relay on loopback that counts bytes, and can slow each connection down."""

import asyncio
import math
import socket
import time
from contextlib import suppress
from threading import Thread

CHUNK = 16384


class Relay:
    """Each direction of each connection has its own `bits_per_second` and its own `delay`."""

    def __init__(self, target_port, bits_per_second=math.inf, delay=0.0):
        self._target, self._rate, self._delay = target_port, bits_per_second / 8, delay
        self.bytes = {"up": 0, "down": 0}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        Thread(target=asyncio.run, args=[self._serve()], daemon=True).start()

    async def _serve(self):
        await (await asyncio.start_server(self._connect, sock=self._listener)).serve_forever()

    async def _connect(self, site_reader, site_writer):
        with suppress(ConnectionError):
            reader, writer = await asyncio.open_connection("127.0.0.1", self._target)
            # asyncio sets this only on sockets that it makes itself.
            site_writer.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
            )
            await asyncio.gather(
                self._pump(site_reader, writer, "up"), self._pump(reader, site_writer, "down")
            )
        site_writer.close()

    async def _pump(self, reader, writer, direction):
        in_flight = asyncio.Queue()

        async def deliver():
            while (item := await in_flight.get()) is not None:
                due, chunk = item
                await asyncio.sleep(due - time.monotonic())
                writer.write(chunk)
            writer.close()

        delivery = asyncio.create_task(deliver())
        with suppress(ConnectionError):
            while chunk := await reader.read(CHUNK):
                self.bytes[direction] += len(chunk)
                await asyncio.sleep(len(chunk) / self._rate)
                in_flight.put_nowait((time.monotonic() + self._delay, chunk))
        in_flight.put_nowait(None)
        await delivery
