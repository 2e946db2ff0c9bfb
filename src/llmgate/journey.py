"""The steps before and after `handle`, which a call takes whether it came over HTTP or from this process."""

from __future__ import annotations

import inspect
import logging
from time import monotonic

from msgspec.structs import replace

from llmgate.call import Call
from llmgate.caller import Caller
from llmgate.candidates import UnknownModelError
from llmgate.chain import Chain, Step
from llmgate.errors import GatewayError, PluginError
from llmgate.lifecycle import Lifecycle
from llmgate.reply import Reply

logger = logging.getLogger("llmgate")


VOUCHED_FOR = "llmgate.caller"
"""A key of the ASGI scope, which only code in this process can set."""


async def authenticate(chain: Chain, call: Call) -> Call:
    if caller := call.scope.get(VOUCHED_FOR):
        return replace(call, caller=caller)
    for step in chain.authenticate:
        caller = step.run(call)
        if type(caller) is not Caller:
            caller = await step.settle(caller)
            if not isinstance(caller, Caller | None):
                raise PluginError(step.plugin, "authenticate must return a Caller, or None")
        if caller is not None:
            return replace(call, caller=caller)
    if chain.authenticate:
        message = "The request has no valid API key or login."
        raise GatewayError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
    return call


async def rewrite(chain: Chain, call: Call) -> Call:
    for step in chain.rewrite:
        result = step.run(call)
        call = result if type(result) is Call else await rewritten(step, result)
    call.record.model = call.model
    return call


async def rewritten(step: Step, result: object) -> Call:
    result = await step.settle(result)
    if not isinstance(result, Call):
        raise PluginError(step.plugin, "rewrite must return a Call: the one it was given, or a changed copy")
    return result


def note_reply(call: Call, reply: Reply, began: float) -> None:
    if type(reply) is not Reply:
        raise TypeError(f"a plugin's `handle` or `attempt` yielded {type(reply).__name__}, and must yield a Reply")
    record = call.record
    record.first_event = monotonic() - began
    if reply.attempt is not None:
        record.backend, record.model = reply.attempt.backend, reply.attempt.model


def note_success(call: Call, reply: Reply) -> None:
    call.record.status = reply.status
    call.record.outcome = "ok" if reply.status < 400 else "failed"


async def note_failure(chain: Chain, call: Call, error: BaseException) -> GatewayError:
    """Returns what the client may be told."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, UnknownModelError):
        try:
            error.offer([entry["id"] for entry in await call.gateway.models(call)])
        except Exception as failure:
            error = failure
    if not isinstance(error, GatewayError):
        plugin = chain.culprit(error)
        who = f"Plugin {plugin!r}" if plugin else "The gateway"
        logger.error("%s failed on call %s.", who, call.id, exc_info=error)
        error = GatewayError(500, f"{who} failed. The log has the cause, under {call.id}.", code="internal_error")
    record = call.record
    record.status, record.outcome = error.status, "failed"
    record.code, record.error = error.code, error.summary or error.message
    return error


def observe(chain: Chain, lifecycle: Lifecycle, call: Call, began: float) -> None:
    record = call.record
    record.duration = monotonic() - began
    if record.backend is None and record.attempts:
        record.backend = record.attempts[-1].backend
    for step in chain.observe:
        try:
            result = step.run(record, call)
        except Exception:
            logger.exception("Plugin %r failed to observe call %s.", step.plugin, record.id)
        else:
            if result is not None and inspect.isawaitable(result):
                lifecycle.spawn(result, f"Plugin {step.plugin!r} failed to observe call {record.id}.")
