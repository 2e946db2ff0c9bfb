"""An ordinary call, served by a provider's batch API."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

from llmgate import (
    Backend,
    BackendError,
    Call,
    CallNext,
    ConfigError,
    Count,
    Gateway,
    GatewayError,
    NoBackendError,
    Reply,
    Replying,
    Retry,
    Seconds,
    Stage,
    checked,
    hookimpl,
)
from llmgate_batch.deferred.batcher import QUEUE_FULL, Batcher, JobLimits
from llmgate_batch.deferred.choice import Connection, VertexOptions, chosen_provider
from llmgate_batch.deferred.held import HeldBytes
from llmgate_batch.deferred.job import NOT_SUBMITTED
from llmgate_batch.deferred.journal import Journal
from llmgate_batch.deferred.pace import Backoff
from llmgate_batch.deferred.provider import traits_of
from llmgate_batch.deferred.transport import LAST_WAIT, NOTE, DeferredTransport, Submission

_LEFT_OUT = "x-llmgate-left-out"
_MOST_NAMED = 20
_MAY_PASS = ((NOT_SUBMITTED, 503), (QUEUE_FULL, 429))


class Deferred:
    """Adds a backend that gathers calls into a provider's batch jobs, for calls that ask for its `tier` tag."""

    # Just inside the heartbeat: a deadline covers a whole vote, and `models` sees the names that `prefix` made.
    stage = Stage.HEARTBEAT.after

    @checked
    def __init__(
        self,
        models: Sequence[str] | Mapping[str, str],
        url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        proxy: str | None = None,
        ca_file: Path | None = None,
        provider: Any = None,
        backend: str = "deferred",
        tags: Mapping[str, str] | None = None,
        window: Seconds = 10,
        max_calls: Count = 10_000,
        max_bytes: Count = 100 * 1024 * 1024,
        poll: Seconds = 5,
        longest_poll: Seconds = 60,
        deadline: Seconds | None = None,
        fallbacks: Mapping[str, str] | None = None,
        store: Path | None = None,
        keep: Seconds = 86400,
        max_held_bytes: Count = 512 * 1024 * 1024,
        project: str | None = None,
        location: str | None = None,
        bucket: str | None = None,
        credentials: Path | None = None,
        storage_url: str | None = None,
    ) -> None:
        if fallbacks and deadline is None:
            raise ConfigError("fallbacks are used once a `deadline` has passed, so set one.")
        if unknown := set(fallbacks or ()) - set(models):
            raise ConfigError(f"fallbacks names {min(unknown)!r}, which is not one of `models`.")
        self._provider, url = chosen_provider(
            provider,
            list(models.values() if isinstance(models, Mapping) else models),
            Connection(url, api_key, headers, proxy, ca_file),
            VertexOptions(project, location, bucket, credentials, storage_url),
        )
        traits = traits_of(self._provider)
        self._transport = DeferredTransport(traits)
        self._backend = Backend(
            url,
            name=backend,
            models=models,
            tags={"tier": "batch", **(tags or {})},
            kind=traits.kind,
            routes=traits.routes,
            api_key=api_key,  # So that the gateway hides them in errors.
            headers=headers,
            transport=self._transport,
        )
        self._tier = "tier", self._backend.tags["tier"]
        self._limits = JobLimits(window, max_calls, max_bytes)
        self._backoff = Backoff(poll, max(poll, longest_poll))
        self._deadline = deadline
        self._fallbacks = fallbacks or {}
        self._folder = store
        self._keep = keep
        self._held = HeldBytes(max_held_bytes)

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        journal = Journal(gateway.directory / (self._folder or "llmgate-deferred"), self._backend.name, self._keep)
        batcher = Batcher(self._provider, journal, self._limits, self._backoff, self._held)
        async with aclosing(self._provider), journal.opened(), batcher.opened():
            try:
                gateway.pool.sync(self, [self._backend])
            except ConfigError:
                name = self._backend.name
                raise ConfigError(f"there are two backends named {name!r}. Set `backend` to another name.") from None
            self._transport.batcher = batcher
            try:
                yield
            finally:
                self._transport.batcher = None

    @hookimpl
    def backends(self) -> list[Backend]:
        return [self._backend]

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        if not self._wants_batch_tier(call):
            return call_next(call)
        caps = [call.get(name) for name in call.max_tokens_fields]
        call = call.with_notes(deferred_caps=caps or call.max_tokens or [])  # Ollama's cap is not a top-level field.
        if not self._backend.serves(call.model):
            return call_next(call)
        # If the provider makes all of a call's choices from one line, there is nothing to fan out.
        fans_out = "n" in self._backend.server_kind.ignored_fields
        whole = call if fans_out else call.with_claim(slots=min(call.claim.slots, 1))
        return call_next(whole) if self._deadline is None else self._with_deadline(call, whole, call_next)

    @hookimpl
    def route(self, call: Call, backends: list[Backend]) -> list[Backend]:
        if self._wants_batch_tier(call) and call.route.gated:
            return backends
        others = [backend for backend in backends if backend.name != self._backend.name]
        if not others:
            raise self._no_backend_error(call)
        return others

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        return self._only_once(call, call_next) if backend.name == self._backend.name else call_next(call)

    @hookimpl
    def models(self, models: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A model that only this backend has cannot be called by its bare name."""
        return [e for e in models if e["id"] != e.get("model") or e.get("backends") != [self._backend]]

    @hookimpl
    def status(self, for_admin: bool) -> dict[str, Any]:
        return {"jobs": self._transport.batcher.report(for_admin) if self._transport.batcher else []}

    def _wants_batch_tier(self, call: Call) -> bool:
        return self._tier in call.notes.get("prefix_tags", ())

    def _no_backend_error(self, call: Call) -> GatewayError:
        name = call.requested_model[:200]
        others = [backend for backend in call.gateway.pool if not isinstance(backend.transport, DeferredTransport)]
        if not call.model or any(backend.serves(call.model) or not backend.models_known for backend in others):
            return NoBackendError(f"No backend for {name!r} is live, other than a batch provider.")
        retry = Retry.OTHER_MODEL
        if not call.route.gated:
            return GatewayError(404, f"A batch provider has no route {call.path}.", code="route_not_found", retry=retry)
        message = f"The model {name!r} is served only in batches. GET /v1/models lists the name to ask for."
        return GatewayError(404, message, code="model_not_found", param="model", retry=retry)

    @asynccontextmanager
    async def _only_once(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        submission = Submission(call, self._backend.name)
        try:
            async with call_next(call.with_notes(**{NOTE: submission})) as reply:
                yield _naming_left_out(call, reply, submission.left_out)
        except BackendError as error:
            if (error.code, error.status) in _MAY_PASS:
                error.retry = Retry.LATER
            else:  # It would be refused again, or it was submitted and may have been paid for.
                error.retry, error.headers["x-should-retry"] = Retry.NEVER, "false"
            raise
        finally:
            submission.correct_attempt()

    @asynccontextmanager
    async def _with_deadline(self, call: Call, whole: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        model = self._fallbacks.get(call.model)
        fallback = model if model is not None and call.caller.may_use(model) else None
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(self._deadline) as deadline:
                    if fallback or call.claim.task:  # Nobody will come back for the provider's answer.
                        whole = whole.with_notes(**{LAST_WAIT: deadline})
                    reply = await stack.enter_async_context(call_next(whole))
            except TimeoutError:
                if fallback is None:
                    message = f"The batch gave no answer within {self._deadline:g} s (deadline)."
                    raise GatewayError(
                        504, message, code="batch_deadline", headers={"x-should-retry": "false"}
                    ) from None
                reply = await stack.enter_async_context(call_next(self._as_fallback(call, fallback)))
            except BackendError as error:
                if fallback is None or error.code != NOT_SUBMITTED:
                    raise
                reply = await stack.enter_async_context(call_next(self._as_fallback(call, fallback)))
            yield reply

    def _as_fallback(self, call: Call, model: str) -> Call:
        call.record.notes["fallback"] = model
        tags = tuple(tag for tag in call.notes["prefix_tags"] if tag != self._tier)
        return call.as_fallback(model).with_notes(prefix_tags=tags)


def _naming_left_out(call: Call, reply: Reply, names: Sequence[str]) -> Reply:
    """As `translate` does, whose own names stay."""
    if not names:
        return reply
    call.record.notes["deferred_left_out"] = shown = [name[:60] for name in names[:_MOST_NAMED]]
    return reply.with_headers({_LEFT_OUT: ", ".join(filter(None, [reply.headers.get(_LEFT_OUT), *shown]))})
