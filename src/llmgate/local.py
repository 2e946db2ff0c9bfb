"""Calls that come from this process and not over HTTP: real ones, and dry runs."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

from llmgate import intake, journey
from llmgate.assembly import Assembly
from llmgate.backend import Backend
from llmgate.call import Call, Client
from llmgate.caller import Caller
from llmgate.candidates import Candidates
from llmgate.chain import Step
from llmgate.claim import Claim
from llmgate.errors import GatewayError
from llmgate.headers import Headers
from llmgate.lifecycle import Lifecycle
from llmgate.paths import normalise
from llmgate.protocol import jsontext
from llmgate.reply import Reply

if TYPE_CHECKING:
    from llmgate.gateway import Gateway

Document = Mapping[str, Any] | bytes


def new_call(
    gateway: Gateway,
    assembly: Assembly,
    path: str,
    caller: Caller,
    headers: Mapping[str, str] | None,
    claim: Claim | None,
) -> Call:
    path, _, query = path.partition("?")
    route = assembly.paths.model_route(normalise(path)) or assembly.paths.passthrough(normalise(path))
    if route is None:
        raise GatewayError(404, f"There is no route {path!r}.", code="route_not_found")
    record = gateway.new_record(route.path)
    record.caller = caller.name
    given, claim = Headers.of(headers or {}), claim.copy() if claim else Claim()
    return Call(
        gateway, record, route, route.path, "POST", query.encode(), given, {}, Client(), caller=caller, claim=claim
    )


@contextlib.asynccontextmanager
async def submit(assembly: Assembly, lifecycle: Lifecycle, call: Call, body: Document) -> AsyncIterator[Reply]:
    began, theirs = monotonic(), None
    assembly.calls += 1
    try:
        call = await journey.rewrite(assembly.chain, _with_body(call, body))
        async with assembly.chain.handle(call) as reply:
            journey.note_reply(call, reply, began)
            try:
                yield reply
            except Exception as error:
                theirs = error
                raise
        if reply.stream is None or reply.attempt is None or reply.attempt.outcome == "ok":
            journey.note_success(call, reply)
    except Exception as error:
        if error is theirs and not isinstance(error, GatewayError):
            raise  # The submitter's own, and no fault of the call.
        failure = await journey.note_failure(assembly.chain, call, error)
        raise failure from (error.__cause__ if failure is error else error)
    finally:
        journey.observe(assembly.chain, lifecycle, call, began)
        assembly.call_ended()


async def explain(assembly: Assembly, call: Call, body: Document) -> AsyncIterator[tuple[str, str, str]]:
    """Runs only the hooks that must be free of effects: `rewrite` and `route`."""
    chain, ranked = assembly.chain, []

    def listing(step: Step) -> Step:
        async def run(call: Call, backends: list[Backend]) -> Any:
            result = await step.settle(step.run(call, backends))
            if isinstance(result, list | tuple):
                ranked.append(("route", step.plugin, ", ".join(getattr(b, "name", "?") for b in result) or "none"))
            return result

        return Step(step.plugin, run)

    try:
        call = _with_body(call, body)
        yield "request", call.caller.name, f"{call.path}, model {call.model!r}"
        for step in chain.rewrite:
            before, call = call, await journey.rewritten(step, step.run(call))
            yield "rewrite", step.plugin, "; ".join(_changes(before, call)) or "no change"
        yield "handle", "", f"{' > '.join(step.plugin for step in chain.steps['handle'])} (not run)"
        backends = Candidates(call, [listing(step) for step in chain.route], call.claim.savings)
        await backends.refresh()
    except Exception as error:
        failure = await journey.note_failure(chain, call, error)
        ranked.append(("refused", str(failure.status), failure.message))
    else:
        best = next((backend for backend in backends if backend.overflow_after is None), backends[0])
        why = call.claim.reasons.get(best.name, "ranked first")
        ranked.append(("likely", best.name, f"{why}; it is asked for {best.models.get(call.model, call.model)!r}"))
    for line in ranked:
        yield line


def _changes(before: Call, after: Call) -> Iterator[str]:
    if after.model != before.model:
        yield f"model {before.model!r} becomes {after.model!r}"
    if after.body.raw != before.body.raw:
        yield f"body of {len(before.body.raw)} bytes becomes one of {len(after.body.raw)}"
    yield from (f"notes {name}" for name, note in after.notes.items() if note is not before.notes.get(name))


def _with_body(call: Call, body: Document) -> Call:
    raw, limit = body if isinstance(body, bytes) else jsontext.encode(body), call.gateway.limits.body_bytes
    if len(raw) > limit:
        raise intake.too_large(limit)
    return intake.with_body(call, intake.parse_body(call, raw))
