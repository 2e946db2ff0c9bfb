"""Tries a call elsewhere, then on other models, as long as the backend's answer has not begun."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any

from msgspec import Meta, Struct

from llmgate import Backend, Call, CallNext, Gateway, GatewayError, Reply, Replying, Seconds, Stage, checked, hookimpl
from llmgate.builtin.failover.hedge import Hedges, Try
from llmgate.builtin.failover.plan import Options, Plan


class Failover:
    """Retries a failed call on another backend, and falls back to other models."""

    stage = Stage.FAILOVER

    @checked
    def __init__(
        self,
        retries: Annotated[int, Meta(ge=0, le=100)] = 2,
        fallbacks: Mapping[str, Sequence[str]] | None = None,
        pause: Annotated[float, Meta(ge=0)] = 0.25,
        longest_pause: Annotated[float, Meta(ge=0)] = 5,
        grace: Seconds = 15,
    ) -> None:
        self._options = Options(retries, fallbacks or {}, pause, longest_pause)
        self._hedges = Hedges(grace)

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        unwatch = gateway.pool.watch(self._hedges.changed if self._options.retries else lambda backend: None)
        try:
            yield
        finally:
            unwatch()
            self._hedges.close()

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        return _Tries(self._options, self._hedges.unbegun, call, call_next)

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        self._hedges.began(backend)
        return call_next(call)

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        if not gateway.pool or not all(backend.models_known for backend in gateway.pool):
            return []
        named = {model for models in self._options.fallbacks.values() for model in models}
        missing = [model for model in named if not any(backend.serves(model) for backend in gateway.pool)]
        return [f"no backend has the fallback {model!r}." for model in sorted(missing)]


class _Tries(Struct, eq=False):
    """Retries only around entering `call_next`. A failure after that is past the point of no return."""

    _options: Options
    _unbegun: dict[Any, Try]
    _call: Call
    _call_next: CallNext
    _entered: Any = None

    async def __aenter__(self) -> Reply:
        call, plan, task = self._call, None, asyncio.current_task()
        while True:
            self._unbegun[task] = current = Try(call, self._call_next)
            try:
                self._entered = self._call_next(call)
                reply: Reply = await self._entered.__aenter__()
            except BaseException as error:
                self._unbegun.pop(task, None)
                if current.hedge is not None and (hedged := await current.hedge.outcome(error)) is not None:
                    self._entered = current.hedge
                    return hedged
                if not isinstance(error, GatewayError):
                    raise
                plan = plan or Plan(self._options, call)
                call, pause = plan.after(error)
            else:
                self._unbegun.pop(task, None)
                if current.hedge is not None:
                    current.hedge.give_up()
                return reply
            if pause:
                await asyncio.sleep(pause)

    async def __aexit__(self, *exc_info: Any) -> Any:
        return await self._entered.__aexit__(*exc_info)
