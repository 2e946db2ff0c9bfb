"""One configuration, checked and ready to serve."""

import contextlib
import functools
import inspect
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from llmgate import pipeline
from llmgate.backends.kinds import BUILT_IN
from llmgate.backends.kinds.base import ServerKind
from llmgate.call import Caller
from llmgate.concurrency import InFlight
from llmgate.config.settings import Settings
from llmgate.errors import ConfigError
from llmgate.hooks.chain import Chain, as_config_error
from llmgate.hooks.loader import Plugin
from llmgate.relay.attempt import Relay
from llmgate.server.endpoints import ENDPOINTS
from llmgate.server.router import Router

# Only these go on to a backend, so that no credential of a host's own login can, whatever it is called.
if TYPE_CHECKING:
    from llmgate.gateway import Gateway

_FORWARDED = ("accept", "user-agent", "anthropic-version", "anthropic-beta", "openai-beta", "traceparent", "tracestate")
_NEVER_FORWARDED = frozenset(
    {"authorization", "x-api-key", "api-key", "cookie", "proxy-authorization", "x-conversation-id"}
    | {"host", "connection", "content-length", "content-encoding", "transfer-encoding", "expect", "upgrade"}
)


class Snapshot:
    """A call keeps the snapshot that it began with, across a reload."""

    def __init__(self, plugins: Sequence[Plugin], settings: Settings, gateway: "Gateway") -> None:
        self.plugins = plugins
        self.shares_state = any(getattr(plugin.instance, "shares_state", False) for plugin in plugins)
        self.enforces_budgets = any(getattr(plugin.instance, "enforces_budgets", False) for plugin in plugins)
        forwarded = [name.lower() for name in (*_FORWARDED, *settings.forward_headers)]
        if refused := _NEVER_FORWARDED.intersection(forwarded):
            raise ConfigError(f"forward_headers: {min(refused)!r} is never sent to a backend.")
        relay = functools.partial(Relay, frozenset(name.encode() for name in forwarded))
        self.chain = Chain(plugins, pipeline.dispatch, relay)
        self.settings = replace(
            settings,
            origins=tuple(map(_as_browsers_send_it, settings.origins)),
            hosts=() if self.chain.authenticate else tuple(map(_without_port, settings.hosts)),
        )
        if settings.open is False and not self.chain.authenticate:
            raise ConfigError(
                "no plugin authenticates, so anyone who reaches the gateway could use it. "
                "List `auth` (`llmgate keygen` makes a key), or allow this with --open."
            )
        if settings.workers > 1 and not self.shares_state:
            raise ConfigError(
                f"each of {settings.workers} workers would count slots and limits alone, and overfill the backends. "
                "Install llmgate-redis and list the `redis` plugin, or run one worker."
            )
        for origin in self.settings.origins:
            if origin != "*" and ("://" not in origin or origin.count("/") != 2):
                raise ConfigError(f"origins: {origin!r} must be a scheme and a host, as in 'https://chat.example.com'.")

        added: list[tuple[str, object]] = []
        for step in self.chain.steps["endpoints"]:
            with as_config_error(step, "endpoints"):
                routes = step.run()
            added += [(step.plugin, route) for route in (routes if isinstance(routes, list | tuple) else [None])]
        self.router = Router([*added, *(("", endpoint) for endpoint in ENDPOINTS)], settings.passthrough)

        self.kinds: dict[str, ServerKind] = {}
        for step in self.chain.steps["server_kinds"]:
            with as_config_error(step, "server_kinds"):
                self.kinds |= {kind.name: kind for kind in step.listed("server_kinds", ServerKind, step.run())}
        self.kinds |= {name: kind for name, kind in BUILT_IN.items() if name not in self.kinds}
        self.translators = [step.run for step in self.chain.steps["translates"]]
        self.calls = InFlight()

        callers = self._listed_callers(gateway)
        if not self.enforces_budgets and (
            name := next((c.name for c in callers if c.monthly_budget is not None), None)
        ):
            raise ConfigError(f"{name!r} has a monthly_budget, and no plugin enforces budgets. List `ledger`.")
        for step in self.chain.steps["validate"]:
            with as_config_error(step, "validate"):
                step.run(callers)

    def _listed_callers(self, gateway: "Gateway") -> list[Caller]:
        """Those that authenticators can list before they have started."""
        callers: list[Caller] = []
        for step in self.chain.steps["callers"]:
            with contextlib.suppress(Exception):
                if inspect.iscoroutine(listed := step.run(None, gateway)):
                    listed.close()
                else:
                    callers += step.listed("callers", Caller, listed)
        return [caller.within(self.settings.teams) for caller in callers]


def _as_browsers_send_it(origin: str) -> str:
    origin = origin.lower().rstrip("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _without_port(host: str) -> str:
    bare_ipv6 = host.count(":") > 1 and "[" not in host
    return (host if bare_ipv6 else re.sub(r":\d+$", "", host)).strip("[]").lower()
