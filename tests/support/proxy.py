"""A loopback proxy that stands for the network between a pool and its server."""

import asyncio
import socket
import struct
import threading
import time

from tests.support.servers import HOST


class Proxy:
    """Forwards `port` to a server on this machine, until told to misbehave.

    All state belongs to the proxy's own loop thread. Other threads only read `sent` and `dials`,
    and replace `target`.
    """

    def __init__(self, server_port):
        self.target = server_port
        self.dials = []
        """When each client came."""
        self._forgotten = set()  # both writers of each flow
        self._forgets_new = False
        self._give_up_after = None
        self._clients = []
        self._writers = []
        self._flowing = asyncio.Event()
        self._flowing.set()
        self.sent = 0
        """Bytes received from clients."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listener = self._await(asyncio.start_server(self._serve, HOST, 0))
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *exc_info):
        self._await(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def silence(self):
        """Go on accepting connections, but hold back every byte and every close."""
        self._call(self._flowing.clear)

    def resume(self):
        self._call(self._flowing.set)
        self._forgets_new = False

    def forget(self, *, new_too=False, give_up_after=None):
        """Drop all that the present flows send, for good, as a NAT does; new ones until `resume`.

        `give_up_after` stands for a client's `tcp_user_timeout`, which a proxy would defeat: a flow
        is reset that many seconds after it first sends in vain.
        """

        def forget():
            self._forgotten.update(self._writers)
            self._forgets_new, self._give_up_after = new_too, give_up_after

        self._call(forget)

    def inject(self, data):
        """Send the newest client `data`, as if from the server."""
        self._call(lambda: self._clients[-1].write(data))

    def hang_up(self):
        """Send the newest client a FIN."""
        self._call(lambda: self._clients[-1].write_eof())

    def reset(self):
        """Send the newest client an RST."""

        def abort():
            sock = self._clients[-1].get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._clients[-1].transport.abort()

        self._call(abort)

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _call(self, function):
        async def call():
            function()

        self._await(call())

    async def _serve(self, from_client, to_client):
        self._clients.append(to_client)
        self._writers.append(to_client)
        self.dials.append(time.monotonic())
        if self._forgets_new:
            self._forgotten.add(to_client)
            await self._copy(from_client, to_client, to_client)
            return
        try:
            from_server, to_server = await asyncio.open_connection(HOST, self.target)
        except OSError:
            to_client.close()
            return
        self._writers.append(to_server)
        await asyncio.gather(
            self._copy(from_client, to_server, to_client), self._copy(from_server, to_client)
        )

    async def _copy(self, reader, writer, client=None):
        try:
            while data := await reader.read(65536):
                if client:
                    self.sent += len(data)
                await self._flowing.wait()
                if writer in self._forgotten:
                    if client and self._give_up_after is not None:
                        self._loop.call_later(self._give_up_after, client.transport.abort)
                elif not writer.is_closing():
                    writer.write(data)
        except OSError:
            pass
        await self._flowing.wait()
        if client or writer not in self._forgotten:
            writer.close()

    def _abort_all(self):
        """Gives the tasks that are still at work."""
        for writer in self._writers:
            writer.transport.abort()
        return asyncio.all_tasks() - {asyncio.current_task()}

    async def _shut_down(self):
        self._listener.close()
        self._flowing.set()
        while tasks := self._abort_all():
            await asyncio.wait(tasks, timeout=0.05)
        # Collects the resets, which asyncio would log as never retrieved.
        await asyncio.gather(*(w.wait_closed() for w in self._writers), return_exceptions=True)
