"""The ASGI app, and all that a host or a plugin can ask of it."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from llmgate import pipeline
from llmgate.backends.backend import Backend, make_backends
from llmgate.backends.pool import Pool
from llmgate.call import ANONYMOUS, Call, Caller
from llmgate.claim import Claim
from llmgate.config.file import make_settings, read_config
from llmgate.config.settings import Limits, Settings, Team
from llmgate.errors import ConfigError, GatewayError, PluginError
from llmgate.headers import Headers
from llmgate.hooks.chain import as_config_error
from llmgate.hooks.explain import explaining
from llmgate.hooks.loader import Plugin, load_plugins
from llmgate.lifespan.runner import Runner, shutting_down
from llmgate.lifespan.snapshot import Snapshot
from llmgate.protocol import jsontext
from llmgate.reply import Reply
from llmgate.request import Requester, new_call, new_id
from llmgate.routes import ModelRoute
from llmgate.server.app import refuse_websocket
from llmgate.server.openapi import describe
from llmgate.server.router import normalise
from llmgate.stores.memory import local_stores

BackendEntry = Backend | str | Mapping[str, Any]
Document = Mapping[str, Any] | bytes
_HOOKS_OF_A_CALL = ("authenticate", "rewrite", "handle", "route", "admit", "attempt", "observe")
_RAISED = "its hook raised; the log has the cause."


class Gateway:
    """The ASGI app. Backends and plugins are given as in TOML, or as objects; `settings` are the other keys."""

    # `Runner` sets these.
    running: bool
    settings: Settings
    limits: Limits
    shares_state: bool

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
        self.pool = Pool()
        self.waiting: set[Call] = set()
        """The dispatches that are in `admit`, with no lease yet."""
        self.in_progress: dict[str, Call] = {}
        """The calls that have not ended, by id, each as it was before its body was read."""
        snapshot = Snapshot(load_plugins(plugins, self.directory), make_settings(settings), self)
        self._runner = Runner(self, snapshot, make_backends(backends, self.directory))
        self._completed: Callable[[dict[str, Any]], dict[str, Any]] = dict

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
        return self._runner.snapshot.chain.plugins

    @property
    def teams(self) -> Mapping[str, Team]:
        return self.settings.teams

    @property
    def enforces_budgets(self) -> bool:
        return self._runner.snapshot.enforces_budgets

    def providers(self, hook: str) -> list[str]:
        """The names of the plugins that have a hook, in the order that they run."""
        return [step.plugin for step in self._runner.snapshot.chain.steps[hook]]

    @property
    def lists_every_caller(self) -> bool:
        """False if an authenticator, such as a login, admits callers that it cannot list."""
        return set(self.providers("authenticate")) <= set(self.providers("callers"))

    def is_admin(self, caller: Caller) -> bool:
        """Whether a caller may read others' prompts and errors. If only local clients are served, they all may."""
        return caller.admin or (caller is ANONYMOUS and not (self.settings.open or self.providers("authenticate")))

    @property
    def chain(self) -> dict[str, list[str]]:
        """The providers of each hook that a call passes through, in its order."""
        return {hook: self.providers(hook) for hook in _HOOKS_OF_A_CALL}

    # Serving.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if not self.running:
                with contextlib.suppress(ConfigError):  # It is logged, and the app answers 503.
                    await self.start()
            await self._runner.app.serve(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._runner.serve_lifespan(receive, send)
        else:
            await refuse_websocket(scope, send)

    def serves(self, scope: Scope, path: str) -> bool:
        """Whether a path below the mount is one of the gateway's."""
        router, path = self._runner.snapshot.router, normalise(path)
        return bool(router.model_route(path) or router.endpoint(scope, path) or router.passthrough(path))

    def route(self, path: str) -> ModelRoute:
        """The route that a call to this path takes. Raises `GatewayError` if there is none."""
        router = self._runner.snapshot.router
        if (route := router.model_route(normalise(path)) or router.passthrough(normalise(path))) is None:
            raise GatewayError(404, f"There is no route {path!r}.", code="route_not_found")
        return route

    def openapi(self, prefix: str = "") -> dict[str, Any]:
        """The `paths` and `components` that describe its routes, when it is mounted at `prefix`."""
        prefix, snapshot = f"/{prefix.strip('/')}".rstrip("/"), self._runner.snapshot
        return describe(snapshot.router, prefix, authenticated=bool(snapshot.chain.authenticate))

    def add_to_openapi(self, host: Any, prefix: str = "") -> None:
        """Makes a FastAPI app's document list its routes too."""
        own = host.openapi

        def joined() -> dict[str, Any]:
            theirs, ours = own(), self.openapi(prefix)
            components = theirs.get("components", {})
            schemes = ours["components"]["securitySchemes"] | components.get("securitySchemes", {})
            paths = ours["paths"] | theirs.get("paths", {})
            return {**theirs, "paths": paths, "components": components | {"securitySchemes": schemes}}

        host.openapi = joined

    @contextlib.asynccontextmanager
    async def submit(
        self,
        path: str,
        body: Document,
        *,
        caller: Caller = ANONYMOUS,
        headers: Mapping[str, str] | None = None,
        claim: Claim | None = None,
        accepted: Callable[[], object] | None = None,
    ) -> AsyncIterator[Reply]:
        """Makes a call from this process, through the whole chain but `authenticate`. Raises `GatewayError`."""
        await self.start()
        if self._runner.drains and claim is not None and claim.background:
            raise shutting_down()
        snapshot, (call, client) = self._runner.snapshot, self._local_call(path, body, caller, headers, claim)
        client.on_accepted = accepted
        with snapshot.calls:
            async with pipeline.run(snapshot.chain, call, client, self._runner.background) as reply:
                try:
                    yield reply
                except Exception as error:
                    client.raised = error
                    raise

    async def explain(
        self, path: str, body: Document, *, caller: Caller = ANONYMOUS, headers: Mapping[str, str] | None = None
    ) -> list[tuple[str, str, str]]:
        """What each step would do with a call, as the step, who takes it, and its effect. Nothing is sent."""
        steps: list[tuple[str, str, str]] = []
        chain = explaining(self._runner.snapshot.chain, steps.append)
        call, client = self._local_call(path, body, caller, headers, None)
        try:
            async with pipeline.run(chain, call, client, self._runner.background):
                pass
        except GatewayError as error:
            steps.append(("refused", str(error.status), error.message))
        return steps

    def _local_call(
        self, path: str, body: Document, caller: Caller, headers: Mapping[str, str] | None, claim: Claim | None
    ) -> tuple[Call, Requester]:
        path, _, query = path.partition("?")
        scope = {"method": "POST", "query_string": query.encode(), pipeline.KNOWN_CALLER: caller}
        client = Requester(body if isinstance(body, bytes) else jsontext.encode(body))
        call = new_call(self, new_id(), self.route(path), Headers.of(headers or {}), scope, client)
        return replace(call, claim=claim.copy()) if claim else call, client

    # Asking the plugins.

    async def models(self, call: Call) -> list[dict[str, Any]]:
        """The models that a call's caller may use, under the names that it would ask for."""
        entries: list[dict[str, Any]] = [
            {"id": self._name_for(call.caller, model), "model": model, "backends": backends}
            for model, backends in self.pool.models().items()
        ]
        for step in self._runner.snapshot.chain.steps["models"]:
            entries = await step.ask(call, entries)
            if not isinstance(entries, list) or not all(isinstance(e, dict) and "id" in e for e in entries):
                raise PluginError(step.plugin, "models must return a list of dicts, each with an 'id'")
        return [{"model": entry["id"], "backends": []} | entry for entry in entries if call.caller.may_use(entry["id"])]

    def _name_for(self, caller: Caller, model: str) -> str:
        """A caller may be allowed `llama3`, which the server lists as `llama3:latest`."""
        return model if caller.may_use(model) else next(filter(caller.may_use, self.pool.names(model)), model)

    async def callers(self, name: str | None = None) -> list[Caller]:
        """The caller of this name, if an authenticator still knows it; with no name, all that they can list."""
        if not self._runner.snapshot.chain.authenticate:
            return [ANONYMOUS] if name in (None, ANONYMOUS.name) else []
        steps = self._runner.snapshot.chain.steps["callers"]
        listed = [caller for step in steps for caller in step.listed("callers", Caller, await step.ask(name, self))]
        return [caller.within(self.teams) for caller in listed]

    async def status(self, *, for_admin: bool = True) -> dict[str, Any]:
        """What each plugin reports, by its name."""
        found = await self._runner.snapshot.chain.reports("status", for_admin)
        return {name: {"error": _RAISED} if isinstance(said, Exception) else said for name, said in found.items()}

    async def account(self, call: Call) -> dict[str, list[Any]]:
        """What the plugins tell a call's caller about itself. `missing` names those that could not."""
        joined: dict[str, list[Any]] = {"allowances": [], "usage": [], "calls": [], "missing": []}
        for plugin, said in (await self._runner.snapshot.chain.reports("account", call)).items():
            for name, rows in (said if isinstance(said, Mapping) else {"missing": [plugin]}).items():
                joined.setdefault(name, []).extend(rows)
        return joined

    async def check(self) -> list[str]:
        """Warnings about the configuration."""
        warnings = []
        for plugin, said in (await self._runner.snapshot.chain.reports("check", self)).items():
            if not isinstance(said or [], Iterable) or isinstance(said, str):
                said = [_RAISED if isinstance(said, Exception) else "check must return a list of strings."]
            warnings += [f"{plugin}: {warning}" for warning in said or ()]
        return warnings

    async def foresee(self) -> None:
        """Adds the backends that plugins would add at the start. Only for a gateway that will never be started."""
        for step in self._runner.snapshot.chain.steps["backends"]:
            with as_config_error(step, "backends"):
                for backend in step.listed("backends", Backend, await step.ask()):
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
        await self._runner.start()

    async def drain(self, timeout: float) -> None:
        """Waits for running calls, and ends with a 503 those that are not done in time.

        Meanwhile `submit` takes no background work, or a batch job would keep it waiting to the end.
        """
        await self._runner.drain(timeout)

    async def stop(self) -> None:
        await self._runner.stop()

    async def reload(self) -> None:
        """Reads the file again: starts what is new, swaps, and stops the old once its calls have ended.

        Raises `ConfigError` and changes nothing if the file is bad.
        """
        if self.source is None:
            raise ConfigError("this gateway was not made from a file, so there is nothing to reload.")
        await self.start()
        with _naming(self.source):
            await self._runner.reload(functools.partial(self._load, self.source))

    def _load(self, source: Path) -> tuple[Snapshot, list[Backend]]:
        if not (written := read_config(source)):  # As a failed template or a full disk leaves it.
            raise ConfigError("it is empty. To remove every backend, write `backends = []`.")
        found = self._completed(written)
        backends = make_backends(found.pop("backends"), self.directory)
        plugins = load_plugins(found.pop("plugins"), self.directory, self._runner.snapshot.plugins)
        snapshot = Snapshot(plugins, make_settings(found), self)
        # Only the file can say so. `--open` was given for the file as it was then.
        meant = "open" in written and make_settings({"open": written["open"]}).open
        if self.providers("authenticate") and not (snapshot.chain.authenticate or meant):
            raise ConfigError("no plugin authenticates any more. If that is meant, write `open = true`.")
        return snapshot, backends


@contextlib.contextmanager
def _naming(source: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from error.__cause__
