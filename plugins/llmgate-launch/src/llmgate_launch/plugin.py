from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from llmgate import Backend, Call, CallNext, ConfigError, Endpoint, Gateway, Reply, Replying, State, checked, hookimpl
from llmgate_launch import unload
from llmgate_launch.manager import ReplicaManager
from llmgate_launch.options import Server
from llmgate_launch.replica import Replica
from llmgate_launch.spec import specs_for

START_SECONDS = 3
"""What a call is taken to save by going to a backend that is already running."""


class Launch:
    """Starts model servers, restarts them when they fail, and stops them when they are idle."""

    @checked
    def __init__(self, servers: Sequence[Server]) -> None:
        self._specs = specs_for(servers)
        self._manager: ReplicaManager | None = None
        self._replicas: dict[Backend, Replica] = {}

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        manager = gateway.stores.kept.setdefault("launch", ReplicaManager(gateway))
        await manager.add(self, self._specs)
        try:
            self._manager, self._replicas = manager, manager.replicas
            manager.sync()
            yield
        finally:
            self._manager = None
            await manager.remove(self)

    @hookimpl
    def backends(self) -> list[Backend]:
        backends = [spec.backend("not-running") for spec in self._specs]
        for backend in backends:
            backend.state = State.COLD
        return backends

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        return unload.endpoints(lambda: list(self._replicas.values()))

    @hookimpl
    def models(self, models: list[dict[str, Any]]) -> list[dict[str, Any]]:
        unlisted = {spec.name for spec in self._specs if spec.server.unlisted}

        def hidden(backends: Sequence[Backend]) -> bool:
            return bool(backends) and all(backend.name in unlisted for backend in backends)

        return [entry for entry in models if not hidden(entry.get("backends", ()))]

    @hookimpl
    def rewrite(self, call: Call) -> Call:
        if self._manager is not None:
            self._manager.sync()  # The first call after a reload must find the new servers.
        return call

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        cold = [backend for backend in backends if backend in self._replicas and not self._replicas[backend].running]
        if not cold or len(cold) == len(backends):
            return backends
        warm = [backend for backend in backends if backend not in cold]
        for backend in warm:
            call.claim.savings[backend.name] = call.claim.savings.get(backend.name, 0) + START_SECONDS
            call.claim.reasons.setdefault(backend.name, "is running")
        return warm + cold

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        replica = self._replicas.get(backend)
        return call_next(call) if replica is None or "launched" in call.notes else _attempt_on(replica, call, call_next)

    @hookimpl
    def status(self, for_admin: bool) -> dict[str, Any]:
        names = {spec.name for spec in self._specs}
        shown = ("phase", "pid", "port", "starts", "failures", "error")
        return {
            replica.name: {key: getattr(replica.status, key) for key in shown}
            | ({"output": list(replica.status.output)} if for_admin else {})
            for replica in self._replicas.values()
            if replica.name in names
        }

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        warnings = []
        for spec in self._specs:
            try:
                spec.invocation(gateway.directory, port=0)
            except ConfigError as error:
                warnings.append(str(error))
        return warnings


@asynccontextmanager
async def _attempt_on(replica: Replica, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
    # If the plugin is listed twice, a call that waited again would keep its own server from stopping.
    async with replica.serving(call), call_next(call.with_notes(launched=True)) as reply:
        yield reply
