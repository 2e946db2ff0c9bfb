"""The life of a call. `run` takes every call through these steps, whether it came from HTTP, `submit` or `explain`.

authenticate → rewrite → handle ( route → admit → attempt ( relay ) ) → observe
"""

import inspect
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic, time

from msgspec.structs import replace

from llmgate.call import ANONYMOUS, Call, Caller
from llmgate.claim import Lease
from llmgate.concurrency import BackgroundTasks
from llmgate.errors import BackendError, GatewayError, PluginError, Retry, UnknownModelError
from llmgate.hooks.candidates import Candidates
from llmgate.hooks.chain import Chain, awaited
from llmgate.record import Wait
from llmgate.relay.attempt import record_refusal
from llmgate.reply import Reply
from llmgate.request import Requester, refuse_unserved_vote, with_body

logger = logging.getLogger("llmgate")

KNOWN_CALLER = "llmgate.caller"
"""A key of the ASGI scope, which only code in this process can set."""


@asynccontextmanager
async def run(chain: Chain, call: Call, client: Requester, background: BackgroundTasks) -> AsyncIterator[Reply]:
    """Yields the reply while its slot is held. Raises `GatewayError`, or what the client itself raised."""
    began, record, in_progress = monotonic(), call.record, call.gateway.in_progress
    in_progress[record.id] = call
    try:
        call = await authenticate(chain, call)
        if call.caller.viewer or call.caller.monthly_budget is not None:
            _check_may_call(call)
        call = await with_body(call, await client.read_body(call.caller.name, call.gateway.limits.body_bytes), client)
        with client.cancel_on_hang_up(call.stream):
            call = await rewrite(chain, call)
            async with chain.handle(call) as reply:  # The plugins' `handle` hooks, around `dispatch`.
                _record_reply(call, reply, began)
                yield reply
        # Only now, so that the slot is free by the time the client can send its next call.
        if await client.finish(reply):
            record.status, record.outcome = reply.status, "ok" if reply.status < 400 else "failed"
    except Exception as error:
        if client.caused(error):
            raise
        if (failure := await record_failure(chain, call, error)) is error:
            raise
        raise failure from error
    finally:
        record.duration = monotonic() - began
        del in_progress[record.id]
        observe(chain, call, background)


@asynccontextmanager
async def dispatch(chain: Chain, call: Call) -> AsyncIterator[Reply]:
    """The inside of `handle`, which runs once for each try, ballot or part: route → admit → attempt."""
    if call.claim.copies == 1 and call.claim.group is None:
        refuse_unserved_vote(call)
    call = replace(call, claim=call.claim.copy())
    backends = Candidates(call, chain.route)
    await backends.refresh()  # The `route` hooks.

    admission, waiting = chain.admit.run(call, backends), call.gateway.waiting
    if not hasattr(admission, "__aenter__"):
        raise PluginError(chain.admit.plugin, "admit must be an @asynccontextmanager that yields a Lease")
    waiting.add(call)
    began = monotonic()
    try:
        async with admission as lease:
            waiting.discard(call)
            if type(lease) is not Lease or lease.backend not in backends:
                raise PluginError(chain.admit.plugin, "admit must yield a Lease on one of the backends it was given")
            lease.backend.count_in_flight(call.model, lease.slots)
            try:
                call.client.accepted()
                async with chain.attempt(replace(call, lease=lease)) as reply:  # The `attempt` hooks, around `Relay`.
                    yield reply
            except BackendError as error:
                error.backend = error.backend or lease.backend  # An `attempt` hook may have raised it.
                if lease.attempt is None:
                    record_refusal(call, lease, error, time() - (monotonic() - began - lease.waited))
                raise
            finally:
                lease.backend.count_in_flight(call.model, -lease.slots)
    finally:
        if call in waiting:
            waiting.discard(call)
            _record_wait_in_vain(call, monotonic() - began)


async def authenticate(chain: Chain, call: Call) -> Call:
    caller = call.scope.get(KNOWN_CALLER) or (None if chain.authenticate else ANONYMOUS)
    for step in () if caller else chain.authenticate:
        if isinstance(caller := step.run(call), Caller) or isinstance(caller := await awaited(caller), Caller):
            break
        if caller is not None:
            raise PluginError(step.plugin, "authenticate must return a Caller, or None")
    if caller is None:
        message = "The request has no valid API key or login."
        raise GatewayError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
    call.record.caller, call.record.team = caller.name, caller.team
    if caller.team is not None:
        caller = caller.within(call.gateway.teams)
    return replace(call, caller=caller)


def _check_may_call(call: Call) -> None:
    if call.caller.viewer:
        raise read_only()
    if not call.gateway.enforces_budgets:  # Or it could spend without limit.
        message = "This caller has a budget, and no plugin enforces budgets. The operator can list `ledger`."
        raise GatewayError(403, message, code="no_ledger")


def read_only() -> GatewayError:
    return GatewayError(403, "A viewer can only read the status and the metrics.", code="read_only")


async def rewrite(chain: Chain, call: Call) -> Call:
    for step in chain.rewrite:
        call = step.run(call)
        if type(call) is not Call and not isinstance(call := await awaited(call), Call):
            raise PluginError(step.plugin, "rewrite must return a Call: the one it was given, or a changed copy")
    call.record.model = call.model
    return call


def observe(chain: Chain, call: Call, background: BackgroundTasks) -> None:
    record = call.record
    if record.backend is None and record.attempts:
        record.backend = record.attempts[-1].backend
    for step in chain.observe:
        try:
            result = step.run(record, call)
        except Exception:
            logger.exception("Plugin %r failed to observe call %s.", step.plugin, record.id)
        else:
            if result is not None and inspect.isawaitable(result):
                background.spawn(result, f"Plugin {step.plugin!r} failed to observe call {record.id}.")


def _record_wait_in_vain(call: Call, waited: float) -> None:
    wait = replace(call.claim.wait or Wait(call.model, time() - waited), waited=waited)
    call.record.waits_in_vain = (*call.record.waits_in_vain, wait)


def _record_reply(call: Call, reply: Reply, began: float) -> None:
    if type(reply) is not Reply:
        raise TypeError(f"a plugin's `handle` or `attempt` yielded {type(reply).__name__}, and must yield a Reply")
    record = call.record
    record.first_event = monotonic() - began
    if reply.attempt is not None:
        record.backend, record.model = reply.attempt.backend, reply.attempt.model


async def record_failure(chain: Chain, call: Call, error: BaseException) -> GatewayError:
    """Returns what the client may be told."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, UnknownModelError):
        try:
            error.suggest_from([entry["id"] for entry in await call.gateway.models(call)])
        except Exception as failure:
            error = failure
    if not isinstance(error, GatewayError):
        plugin = chain.plugin_that_raised(error)
        who = f"Plugin {plugin!r}" if plugin else "The gateway"
        logger.error("%s failed on call %s.", who, call.id, exc_info=error)
        error = GatewayError(500, f"{who} failed. The log has the cause, under {call.id}.", code="internal_error")
    record = call.record
    record.status, record.outcome = error.status, "failed"
    record.code, record.error = error.code, error.summary or error.message
    call.error_texts[None] = error.message
    record.postponed = call.claim.task is not None and bool(error.retry & Retry.WAIT)
    record.by_caller = error.by_caller and not record.postponed
    return error
