"""Runs a node's model on one thread of its own, so that the node answers probes while it computes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llmgate_mesh.node.model import Model, use_threads
from llmgate_mesh.node.sessions import Sessions
from llmgate_mesh.node.settings import Settings
from llmgate_mesh.wire import Tensor

T = TypeVar("T")


class Runner:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.context = min(settings.context, model.context)
        self.sessions = Sessions(model.new_cache, settings.sessions, self.context, settings.expiry)
        self._thread = ThreadPoolExecutor(1, initializer=use_threads, initargs=(settings.threads,))

    async def compute(self, work: Callable[[], T]) -> T:
        """In the order of asking."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def advance(self, session: str, position: int | None, tensor: Tensor) -> Tensor:
        cache = self.sessions.extend(session, position, tensor.shape[1])
        try:
            return await self.compute(lambda: self.model.run(cache, tensor))
        except BaseException:
            self.sessions.close(session)  # Some layers may have seen the tokens, and some not.
            raise

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
