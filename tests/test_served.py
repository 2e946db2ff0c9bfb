"""The servers that tests run leave no connection open, whenever they stop."""

import asyncio
import contextlib
import socket

import pytest

from llmgate.testing import SimulatedServer, serve
from tests.support import listening


@pytest.mark.parametrize("turns", range(6))
async def test_a_kill_resets_a_connection_however_far_it_has_been_accepted(turns):
    async with serve(SimulatedServer(), lifespan="off") as served:
        with socket.create_connection(("127.0.0.1", served.port), timeout=5) as client:
            for _ in range(turns):
                await asyncio.sleep(0)
            await served.kill()
            with pytest.raises(ConnectionResetError):
                client.recv(1)


@pytest.mark.parametrize("turns", range(6))
async def test_a_listener_ends_a_connection_however_far_it_has_been_accepted(turns):
    with socket.socket() as client:
        client.settimeout(5)
        async with listening(lambda reader, writer: reader.read()) as port:
            client.connect(("127.0.0.1", port))
            for _ in range(turns):
                await asyncio.sleep(0)
        with contextlib.suppress(ConnectionResetError):
            assert client.recv(1) == b""


async def test_a_killed_server_keeps_its_port_until_its_block_ends():
    async with serve(SimulatedServer(), lifespan="off") as served:
        address = ("127.0.0.1", served.port)
        for _ in range(2):
            await served.kill()
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(address)
            await served.start()
        await served.kill()
    with socket.socket() as other:
        other.bind(address)
