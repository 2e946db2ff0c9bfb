"""Tells a caller whose funds were too low, and what it can change."""

from llmgate import Call, GatewayError
from llmgate.protocol import OLLAMA
from llmgate_ledger.accounts import Limit
from llmgate_ledger.media import Media
from llmgate_ledger.pricing import Pricing
from llmgate_ledger.reserving import FundsRequest

_MEDIA_FIELDS = {"image": "n", "second": "file", "character": "input"}


def out_of_funds(call: Call, media: Media, request: FundsRequest, limit: Limit, pricing: Pricing) -> GatewayError:
    show = pricing.show
    if limit.name == "balance":
        code, funds, remedy = "insufficient_balance", f"the balance is {show(limit.funds)}", "top up"
    else:
        whose = f"the caller {request.caller!r}" if limit.name == "budget" else f"the team {request.policy.team!r}"
        funds = f"{show(max(limit.funds, 0))} is left of this month's budget for {whose}"
        code, remedy = "budget_exceeded", "wait for next month"
    if limit.reserved:
        funds += f", of which running calls have reserved {show(limit.reserved)}"
        if request.tokens_for(limit.funds) is not None:
            remedy = "try again when those calls have ended"

    field = _cap_field(call) if request.per_token else _MEDIA_FIELDS.get(media.unit)
    if request.per_token and request.cost(1) <= limit.free:
        advice = f"Lower `{field}` to {request.affordable(limit.free)}, or {remedy}."
    elif request.per_token and call.choices > 1 and request.cost(1) <= limit.free * call.choices:
        field, advice = "n", f"Lower `n`, or {remedy}."
    elif request.per_token:
        advice = f"No `{field}` is low enough, so {remedy}."
    elif field and media.quantity > 1:
        advice = f"Ask for less in `{field}`, or {remedy}."
    else:
        field, advice = None, f"{remedy.capitalize()}."
    message = f"This call may cost {show(request.cost(request.min_tokens))}, and {funds}. {advice}"
    return GatewayError(402, message, code=code, param=field)


def _cap_field(call: Call) -> str:
    """The field that holds the call's token cap, or else the dialect's usual one."""
    if not (fields := call.max_tokens_fields):
        return "options.num_predict" if call.route.dialect is OLLAMA else "sampling_params.max_new_tokens"
    stated = [name for name in fields if call.get(name) is not None]
    return next((name for name in stated if call.get(name) == call.max_tokens), (stated or fields)[0])
