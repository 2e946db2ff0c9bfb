"""Sets and removes a request's settings, for a model, an alias or a backend."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import UNSET, Struct

from llmgate import Backend, Call, CallNext, ConfigError, Gateway, Replying, Stage, checked, hookimpl, matches, matching
from llmgate.protocol import Json

_CAP = "max_tokens"
_CAP_NAMES = (_CAP, "max_completion_tokens", "max_output_tokens", "num_predict", "n_predict", "max_new_tokens")
# The gateway has routed, counted or checked a call by these.
_FIXED = frozenset(
    {"model", "stream", "stream_options", "n", "n_cmpl", "best_of", "messages", "input", "prompt", "options"}
    | {"sampling_params", "previous_response_id", "conversation", "background", "redundancy"}
)
_MERGED = ("chat_template_kwargs", "metadata", "logit_bias", "reasoning", "text", "output_config", "provider")
_ONLY_TO_GENERATE = frozenset(
    {_CAP, "temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty"}
    | {"repetition_penalty", "repeat_penalty", "reasoning_effort", "verbosity", "chat_template_kwargs", "logit_bias"}
)


class Rule(Struct, frozen=True, kw_only=True):
    defaults: dict[str, Any] = {}
    overrides: dict[str, Any] = {}
    drop: list[str] = []

    def __post_init__(self) -> None:
        if fixed := _FIXED.intersection(name.casefold() for name in (*self.defaults, *self.overrides, *self.drop)):
            raise ValueError(f"{min(fixed)!r} cannot be set or dropped here")
        for name, value in (*self.defaults.items(), *self.overrides.items()):
            if name in _CAP_NAMES and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a positive whole number")


class _Applied(Struct, frozen=True):
    """The models for which a call was changed, and what the fields were before."""

    models: tuple[str, str]
    before: Json


class Params:
    """Defaults, overrides and dropped fields, written once in chat's names and applied in every dialect."""

    stage = Stage.DEFAULT.after  # After `prefix`, so that it sees both an alias and its model.

    @checked
    def __init__(self, models: Mapping[str, Rule] | None = None, backends: Mapping[str, Rule] | None = None) -> None:
        self._models, self._backends = models or {}, backends or {}
        if not (self._models or self._backends):
            raise ConfigError("give `models` or `backends`.")

    @hookimpl
    def rewrite(self, call: Call) -> Call:
        """Before routing, so that limits, votes and translation see the call as it will be sent."""
        changed = _applied(call, self._for_model(call))
        names = {*call.body.names(), *changed.body.names()} if changed.body is not call.body else ()
        before = {name: call.get(name, UNSET) for name in names if call.body.view(name) != changed.body.view(name)}
        return changed.with_notes(params=_Applied((call.requested_model, call.model), before))

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        done: _Applied | None = call.notes.get("params")
        rules, cap = list(matching(self._backends, backend.name)), call.max_tokens if call.metered else None
        if done and done.models != (call.requested_model, call.model):  # A fallback has settings of its own.
            call = _applied(call.with_fields(**done.before).with_notes(chat_fields={}), self._for_model(call))
        call = _applied(call, rules)
        return call_next(call.with_max_tokens(cap) if cap else call)  # No more than was reserved for it.

    @hookimpl
    def check(self, gateway: Gateway) -> list[str]:
        names = [backend.name for backend in gateway.pool]
        unused = [glob for glob in self._backends if names and not matches(glob, *names)]
        return [f"no backend is named {glob!r}, unless a plugin adds one." for glob in unused]

    def _for_model(self, call: Call) -> list[Rule]:
        return list(matching(self._models, call.requested_model, *call.gateway.pool.names(call.model)))


def _applied(call: Call, rules: list[Rule]) -> Call:
    if not rules or not call.route.gated:
        return call
    request = _Request(call)
    for name in (name for rule in rules for name in rule.drop):
        request.drop(_usual_name(name))
    for name, value in _settings(call, (rule.defaults for rule in rules)):
        if (own := request.get(name)) is None or (name in _MERGED and isinstance(own, dict)):
            request.set(name, value if own is None else _merged(value, own))
    for name, value in _settings(call, (rule.overrides for rule in reversed(rules))):
        request.set(name, _merged(request.get(name), value) if name in _MERGED else value)
    return request.call


def _settings(call: Call, tables: Iterable[Json]) -> Iterable[tuple[str, Any]]:
    named = ((_usual_name(name), value) for table in tables for name, value in table.items())
    return [(name, value) for name, value in named if call.generates or name not in _ONLY_TO_GENERATE]


def _usual_name(name: str) -> str:
    return _CAP if name in _CAP_NAMES else name


def _merged(weaker: Any, stronger: Any) -> Any:
    if isinstance(weaker, dict) and isinstance(stronger, dict):
        return weaker | {name: _merged(weaker.get(name), value) for name, value in stronger.items()}
    return stronger


class _Request:
    """A call's settings by chat's names. One that its dialect has no place for waits in a note for `translate`."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def get(self, name: str) -> Any:
        if name == _CAP:
            return self.call.max_tokens
        waiting = self.call.notes.get("chat_fields", {})
        return waiting[name] if name in waiting else self.call.route.dialect.setting(self.call.body, name)

    def set(self, name: str, value: Any) -> None:
        if name == _CAP:
            if value != self.call.max_tokens:
                self.call = self.call.without_max_tokens().with_max_tokens(value)
        elif not self.call.route.dialect.takes_setting(name):
            self.call = self.call.with_notes(chat_fields={**self.call.notes.get("chat_fields", {}), name: value})
        else:
            self.call = self.call.with_setting(name, value)

    def drop(self, name: str) -> None:
        waiting = {key: value for key, value in self.call.notes.get("chat_fields", {}).items() if key != name}
        call = self.call.with_notes(chat_fields=waiting)
        self.call = call.without_max_tokens() if name == _CAP else call.with_setting(name, None)
