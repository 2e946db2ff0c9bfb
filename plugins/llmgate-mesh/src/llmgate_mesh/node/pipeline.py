"""Takes one call's tokens through the first node's own layers, and then through each later node of its route."""

import asyncio
import contextlib
import secrets
from collections.abc import Sequence
from urllib.parse import quote

import anyio

from llmgate import GatewayError, fan_out
from llmgate_mesh.client import Client, PeerError
from llmgate_mesh.node.runner import Runner
from llmgate_mesh.node.settings import Settings
from llmgate_mesh.topology import Shard, span
from llmgate_mesh.wire import ITEM_BYTES, Envelope, Tensor, WireError

_CLOSE_SECONDS = 2


class Pipeline:
    def __init__(self, runner: Runner, hops: Sequence[Shard], client: Client, settings: Settings) -> None:
        self._runner = runner
        self._hops = hops
        self._client = client
        self._settings = settings
        self._session = secrets.token_hex(16)
        self._position = 0
        self._reached = 0
        # Locks are fair, so chunks pass each node in order, while one node works on a chunk and the next on another.
        self._hop_locks = [asyncio.Lock() for _ in range(len(hops) + 1)]
        token_bytes = runner.model.width * ITEM_BYTES[runner.model.dtype]
        tokens_in_flight = max(settings.bytes_in_flight // token_bytes, 1)
        self._chunk_tokens = min(settings.chunk_tokens, tokens_in_flight)
        self._chunks_in_flight = asyncio.Semaphore(tokens_in_flight // self._chunk_tokens)

    async def feed(self, tokens: list[int]) -> Tensor:
        """What the last layer makes of the last chunk of these tokens."""
        chunks = [tokens[at : at + self._chunk_tokens] for at in range(0, len(tokens), self._chunk_tokens)]
        if len(chunks) == 1:
            return await self._run_chunk(tokens, 0, 1)
        result: asyncio.Future[Tensor] = asyncio.get_running_loop().create_future()

        async def run_chunk(index: int) -> None:
            async with self._chunks_in_flight:
                tensor = await self._run_chunk(chunks[index], index, len(chunks))
            if index == len(chunks) - 1:
                result.set_result(tensor)

        async with fan_out() as tasks:
            for index in range(len(chunks)):
                tasks.start_soon(run_chunk, index)
            return await asyncio.shield(result)

    async def aclose(self) -> None:
        """Frees the session on every node. One that misses this lets it expire."""

        async def free(hop: Shard) -> None:
            with contextlib.suppress(PeerError):
                await self._client.request("DELETE", f"{hop.endpoint}/sessions/{self._session}")

        self._runner.sessions.close(self._session)
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
            async with anyio.create_task_group() as tasks:
                for hop in self._hops[: self._reached]:
                    tasks.start_soon(free, hop)

    async def _run_chunk(self, tokens: list[int], index: int, total: int) -> Tensor:
        position = self._position
        self._position += len(tokens)
        async with self._hop_locks[0]:
            tensor = await self._runner.advance(self._session, position, self._runner.model.embed(tokens))
        for number, hop in enumerate(self._hops, 1):
            envelope = Envelope(
                tensor.shape, tensor.dtype, self._session, index, total, number, self._settings.compress
            )
            async with self._hop_locks[number]:
                self._reached = max(self._reached, number)
                tensor = await self._forward(hop, envelope, position, tensor)
        return tensor

    async def _forward(self, hop: Shard, envelope: Envelope, position: int, tensor: Tensor) -> Tensor:
        headers = envelope.headers | {
            "x-meshnet-model": quote(self._settings.name),
            "x-meshnet-layers": span(hop.layers),
            "x-meshnet-position": str(position),
        }
        url, who = f"{hop.endpoint}/forward", f"The node with layers {span(hop.layers)}"
        try:
            answer = await self._client.request("POST", url, envelope.pack(tensor), headers, limit=envelope.body_limit)
            return envelope.read_answer(answer.headers, answer.body)
        except PeerError as error:
            status = 503 if error.status == 503 else 502
            raise GatewayError(status, f"{who} failed: {error}.", code="route_failed") from None
        except WireError as error:
            raise GatewayError(502, f"{who} gave a wrong answer: {error}.", code="route_failed") from None
