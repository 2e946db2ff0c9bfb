from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from starlette.types import Receive, Scope, Send

from llmgate import local
from llmgate.assembly import Assembly
from llmgate.backend import Backend
from llmgate.call import Call
from llmgate.caller import ANONYMOUS, Caller
from llmgate.chain import blaming
from llmgate.claim import Claim
from llmgate.config import make_backends, make_settings, read_config
from llmgate.errors import ConfigError, GatewayError, PluginError
from llmgate.front import Front
from llmgate.lifecycle import Lifecycle, detached
from llmgate.memory import local_stores
from llmgate.paths import normalise
from llmgate.plugins import Plugin, load_plugins
from llmgate.pool import Pool
from llmgate.record import Record
from llmgate.reply import Reply
from llmgate.roster import Roster
from llmgate.siblings import notice_siblings

logger = logging.getLogger("llmgate")

BackendEntry = Backend | str | Mapping[str, Any]
_CLEAN_UP_SECONDS = 5
_HOOKS_OF_A_CALL = ("authenticate", "rewrite", "handle", "route", "admit", "attempt", "observe")
_RAISED = "its hook raised; the log has the cause."


class Gateway:
    """The ASGI app. Backends and plugins are given as in TOML, or as objects; `settings` are the other keys."""

    def __init__(
        self,
        backends: Iterable[BackendEntry] = (),
        plugins: Iterable[object] = (),
        *,
        directory: str | os.PathLike[str] = ".",
        **settings: Any,
    ) -> None:
        self.directory = Path(directory).resolve()
        """Where relative paths, and plugins named as `module:Class`, are looked for."""
        self.source: Path | None = None
        self.stores = local_stores()
        self.running = False
        assembly = Assembly(load_plugins(plugins, self.directory), make_settings(settings))
        self.pool = Pool(assembly.settings.timeouts)
        self._roster = Roster(self.pool)
        self._roster.apply(make_backends(backends, self.directory))
        self._use(assembly)
        self._lifecycle = Lifecycle()
        self._front = Front(self, self._lifecycle)
        self._completed: Callable[[dict[str, Any]], dict[str, Any]] = dict
        self._retiring: set[Assembly] = set()
        self._keeper: asyncio.Task[None] | None = None
        self._warned = False
        self._drains = 0
        self._ids = random.Random()

    @classmethod
    def from_toml(
        cls,
        path: str | os.PathLike[str],
        *,
        backends: Iterable[BackendEntry] = (),
        plugins: Iterable[object] = (),
        **settings: Any,
    ) -> Self:
        """Backends and plugins given here come after the file's; settings replace the file's."""
        source, backends, plugins = Path(path), list(backends), list(plugins)

        def completed(written: dict[str, Any]) -> dict[str, Any]:
            found = written | settings
            return found | {
                "backends": found.get("backends", []) + backends,
                "plugins": found.get("plugins", []) + plugins,
            }

        with _naming(source):
            gateway = cls(**completed(read_config(source)), directory=source.parent)
        gateway.source, gateway._completed = source.absolute(), completed
        return gateway

    @property
    def plugins(self) -> Sequence[Plugin]:
        """The chain, outermost first."""
        return self._assembly.chain.plugins

    def providers(self, hook: str) -> list[str]:
        """The names of the plugins that have a hook, in the order that they run."""
        return [step.plugin for step in self._assembly.chain.steps[hook]]

    @property
    def chain(self) -> dict[str, list[str]]:
        """The providers of each hook that a call passes through, in its order."""
        return {hook: self.providers(hook) for hook in _HOOKS_OF_A_CALL}

    # Serving.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if not self.running:
                with contextlib.suppress(ConfigError):  # It is logged, and the front answers 503.
                    await self.start()
            await self._front.serve(self._assembly, scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._speak_lifespan(receive, send)
        else:
            await send({"type": "websocket.close"})

    def serves(self, scope: Scope, path: str) -> bool:
        """Whether a path below the mount is one of the gateway's."""
        paths, path = self._assembly.paths, normalise(path)
        return bool(paths.model_route(path) or paths.endpoint(scope, path) or paths.passthrough(path))

    @contextlib.asynccontextmanager
    async def submit(
        self,
        path: str,
        body: local.Document,
        *,
        caller: Caller = ANONYMOUS,
        headers: Mapping[str, str] | None = None,
        claim: Claim | None = None,
    ) -> AsyncIterator[Reply]:
        """Makes a call from this process, through the whole chain but `authenticate`. Raises `GatewayError`."""
        await self.start()
        if self._drains and claim is not None and claim.background:
            raise _shutting_down()
        call = local.new_call(self, self._assembly, path, caller, headers, claim)
        async with local.submit(self._assembly, self._lifecycle, call, body) as reply:
            yield reply

    async def explain(
        self, path: str, body: local.Document, *, caller: Caller = ANONYMOUS, headers: Mapping[str, str] | None = None
    ) -> list[tuple[str, str, str]]:
        """What each step would do with a call, as the step, who takes it, and its effect. Nothing is sent."""
        call = local.new_call(self, self._assembly, path, caller, headers, None)
        return [step async for step in local.explain(self._assembly, call, body)]

    def new_record(self, path: str) -> Record:
        return Record("req_" + self._ids.getrandbits(96).to_bytes(12).hex(), path, time.time())

    # Asking the plugins.

    async def models(self, call: Call) -> list[dict[str, Any]]:
        """The models that a call's caller may use, under the names that it would ask for."""
        entries: list[dict[str, Any]] = [
            {"id": self._name_for(call.caller, model), "model": model, "backends": backends}
            for model, backends in self.pool.models().items()
        ]
        for step in self._assembly.chain.steps["models"]:
            entries = await step.settle(step.run(call, entries))
            if not isinstance(entries, list) or not all(isinstance(e, dict) and "id" in e for e in entries):
                raise PluginError(step.plugin, "models must return a list of dicts, each with an 'id'")
        return [{"model": entry["id"], "backends": []} | entry for entry in entries if call.caller.may_use(entry["id"])]

    def _name_for(self, caller: Caller, model: str) -> str:
        """A caller may be allowed `llama3`, which the server lists as `llama3:latest`."""
        return model if caller.may_use(model) else next(filter(caller.may_use, self.pool.names(model)), model)

    async def callers(self, name: str | None = None) -> list[Caller]:
        """The caller of this name, if an authenticator still knows it; with no name, all that they can list."""
        if not self._assembly.chain.authenticate:
            return [ANONYMOUS] if name in (None, ANONYMOUS.name) else []
        steps = self._assembly.chain.steps["callers"]
        return [caller for step in steps for caller in await step.listed("callers", Caller, name)]

    async def status(self) -> dict[str, Any]:
        """What each plugin reports, by its name."""
        found = await self._assembly.chain.reports("status")
        return {name: {"error": _RAISED} if isinstance(said, Exception) else said for name, said in found.items()}

    async def check(self) -> list[str]:
        """Warnings about the configuration."""
        warnings = []
        for plugin, said in (await self._assembly.chain.reports("check", self)).items():
            if not isinstance(said or [], Iterable) or isinstance(said, str):
                said = [_RAISED if isinstance(said, Exception) else "check must return a list of strings."]
            warnings += [f"{plugin}: {warning}" for warning in said or ()]
        return warnings

    async def foresee(self) -> None:
        """Adds the backends that plugins would add at the start. Only for a gateway that will never be started."""
        for step in self._assembly.chain.steps["backends"]:
            with blaming(step, "backends"):
                for backend in await step.listed("backends", Backend):
                    self.pool.add(backend, backend.state)

    # Starting, reloading and stopping.

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For a host's `lifespan=`, or for `async with`. Without it, the first request starts the gateway."""
        await self.start()
        try:
            yield
        finally:
            await self.stop()

    async def start(self) -> None:
        """Starts the plugins, once, however many ask."""
        if self._keeper is None or self._keeper.done():
            self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._stopping, self._reloading = asyncio.Event(), asyncio.Lock()
            self._keeper = detached(self._keep())
        await asyncio.shield(self._ready)

    async def drain(self, timeout: float) -> None:
        """Waits for running calls, and ends with a 503 those that are not done in time.

        Meanwhile `submit` takes no background work, or a batch job would keep it waiting to the end.
        """
        self._drains += 1
        try:
            async with asyncio.timeout(timeout):
                while busy := [assembly for assembly in (self._assembly, *self._retiring) if assembly.calls]:
                    await busy[0].idle()
        except TimeoutError:
            self._front.board.interrupt_all(_shutting_down())
        finally:
            self._drains -= 1

    async def stop(self) -> None:
        if self._keeper is not None:
            self._stopping.set()
            await asyncio.wait([self._keeper])

    async def reload(self) -> None:
        """Reads the file again: starts what is new, swaps, and stops the old once its calls have ended.

        Raises `ConfigError` and changes nothing if the file is bad.
        """
        if self.source is None:
            raise ConfigError("this gateway was not made from a file, so there is nothing to reload.")
        await self.start()
        async with self._reloading:
            old = self._assembly
            with _naming(self.source):
                if not (written := read_config(self.source)):  # As a failed template or a full disk leaves it.
                    raise ConfigError("it is empty. To remove every backend, write `backends = []`.")
                found = self._completed(written)
                backends = make_backends(found.pop("backends"), self.directory)
                new = Assembly(load_plugins(found.pop("plugins"), self.directory, old.plugins), make_settings(found))
                self._roster.check(backends)
                await self._lifecycle.start(self, new)
            self._use(new)
            self._roster.apply(backends)
            self._retiring.add(old)
            self._lifecycle.spawn(self._retire(old), "Stopping the old configuration failed.")

    def _use(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self.settings = assembly.settings
        self.shares_state = assembly.shares_state
        self.limits = assembly.settings.limits
        self.forwarded_headers = assembly.forwarded_headers
        self.pool.use_timeouts(assembly.settings.timeouts)

    async def _retire(self, old: Assembly) -> None:
        await old.idle()
        self._retiring.discard(old)
        in_use = {plugin for assembly in (self._assembly, *self._retiring) for plugin in assembly.plugins}
        await self._lifecycle.stop([plugin for plugin in old.plugins if plugin not in in_use])

    async def _keep(self) -> None:
        """Lives as long as the gateway runs, so that even a loop that just closes leaves it ready to start again."""
        try:
            self._ids.seed()  # Workers may have been forked from one process.
            if self.settings.open is None and not self._assembly.chain.authenticate and not self._warned:
                self._warned = True
                logger.warning("No plugin authenticates, so anyone who reaches the gateway can use it. See `open`.")
            await self._lifecycle.start(self, self._assembly)
            with contextlib.nullcontext() if self.shares_state else notice_siblings(self.pool):
                self.running = True
                self._ready.set_result(None)
                await self._stopping.wait()
        except ConfigError as error:
            bug = None if isinstance(error.__cause__, ConfigError) else error.__cause__
            logger.error("The gateway could not start: %s", error, exc_info=bug)
            self._ready.set_exception(error)
        finally:
            self._ready.cancel()
            await self._lifecycle.finish_tasks(_CLEAN_UP_SECONDS)
            await self._lifecycle.stop()
            await self.pool.aclose()
            self._front.board.close()
            self.running = False

    async def _speak_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.start()
        except ConfigError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        try:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        finally:
            await self.stop()
        await send({"type": "lifespan.shutdown.complete"})


def _shutting_down() -> GatewayError:
    return GatewayError(503, "The gateway is shutting down.", code="shutting_down")


@contextlib.contextmanager
def _naming(source: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from error.__cause__
