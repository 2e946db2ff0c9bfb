"""OpenAI's Batch API, run on the slots that interactive calls leave."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta
from starlette.routing import Route

from llmgate import Count, Gateway, Seconds, checked, fan_out, hookimpl
from llmgate_batch.batches.api import Api
from llmgate_batch.batches.objects import Options
from llmgate_batch.batches.runner import Runner
from llmgate_batch.batches.store import Store

NotNegative = Annotated[int, Meta(ge=0)]
_JOBS_SHOWN = 20


class Batches:
    """Serves /v1/files and /v1/batches, and runs the jobs as background work."""

    @checked
    def __init__(
        self,
        store: Path | None = None,
        max_lines: Count = 50_000,
        max_bytes: Count = 200 * 1024 * 1024,
        min_free_bytes: NotNegative = 256 * 1024 * 1024,
        keep: Seconds = 30 * 86400,
        leave_free: NotNegative = 0,
        lines_at_once: Count | None = None,
        jobs_at_once: Count = 4,
        max_jobs: Count = 1000,
    ) -> None:
        self._folder = store
        self._options = Options(
            max_lines, max_bytes, min_free_bytes, keep, leave_free, lines_at_once, jobs_at_once, max_jobs
        )
        self._api = Api(self._options)
        self._runner: Runner | None = None

    @hookimpl
    def endpoints(self) -> list[Route]:
        return self._api.routes()

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        folder = gateway.directory / (self._folder or "llmgate-batches")
        async with Store(folder, self._options).opened() as store, fan_out() as tasks:
            self._runner = Runner(gateway, store, self._options)
            self._api.connect(store, self._runner.wake)
            tasks.start_soon(self._runner.run)
            try:
                yield
            finally:
                self._runner = None

    @hookimpl
    async def status(self, for_admin: bool) -> dict[str, Any]:
        return {"jobs": await self._runner.report(_JOBS_SHOWN, for_admin) if self._runner else []}
