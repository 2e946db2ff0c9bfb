"""Asks several replicas, and returns what most of them say."""

import pkgutil
import re
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Literal

from llmgate import (
    Call,
    CallNext,
    ConfigError,
    Count,
    GatewayError,
    ModelRoute,
    Reply,
    Replying,
    Stage,
    checked,
    hookimpl,
    invalid,
    matches,
)
from llmgate.builtin.vote.ballots import Ballot, Poll
from llmgate.builtin.vote.compare import frozen, is_empty, meaning
from llmgate.protocol import ANTHROPIC, COMPACTION, OLLAMA, OPENAI, RESPONSES, Json, usage_object

HEADER, _FIELD = "x-llmgate-redundancy", "redundancy"
_REQUEST_CHAT = ModelRoute("/v1/request", "chat", OPENAI, upstream="/v1/chat/completions")
_REQUEST_TEXT = ModelRoute("/v1/request", "completions", OPENAI, upstream="/v1/completions")
_REQUEST_SIZE = 3


class Vote:
    """Returns the answer that most replicas agree on."""

    stage = Stage.VOTE

    @checked
    def __init__(
        self,
        models: Mapping[str, Count] | None = None,
        extract: str | None = None,
        compare: Any = None,
        distinct: bool = False,
        wait: Literal["decided", "all"] = "decided",
        require: Literal["plurality", "majority"] = "majority",
    ) -> None:
        self._models = models or {}
        self._distinct = distinct
        self._wait_for_all = wait == "all"
        self._majority = require == "majority"
        self._compare = _comparer(extract, compare)

    @hookimpl
    def endpoints(self) -> list[ModelRoute]:
        return [_REQUEST_CHAT]

    @hookimpl
    def rewrite(self, call: Call) -> Call:
        size = self._redundancy(call)
        call = call.without(_FIELD)
        if call.requested_route is _REQUEST_CHAT and "prompt" in call.body and "messages" not in call.body:
            call = call.with_route(_REQUEST_TEXT)
        if size == 1:
            return call.with_notes(ballots=1) if HEADER in call.headers else call
        return call.with_claim(copies=call.claim.copies * size).with_notes(ballots=size)

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        size = call.notes.get("ballots", 1)
        if size == 1 and call.requested_route is not _REQUEST_CHAT:
            return call_next(call)
        return self._vote(call, call_next, size)

    def _redundancy(self, call: Call) -> int:
        asked = call.get(_FIELD)
        if asked is None and (header := call.headers.get(HEADER)) is not None:
            asked = int(header) if re.fullmatch(r"[0-9]{1,9}", header.strip()) else header
        if call.requested_route is _REQUEST_CHAT and call.stream:
            raise invalid("/v1/request does not stream. To stream, send `redundancy` to /v1/chat/completions.", _FIELD)
        by_default = asked is None
        if asked is None and call.generates:
            names = _names(call) if self._models else ()
            defaults = (size for glob, size in self._models.items() if matches(glob, *names))
            asked = next(defaults, _REQUEST_SIZE if call.requested_route is _REQUEST_CHAT else 1)
        if asked is None:
            return 1
        if type(asked) is not int or asked < 1:
            raise invalid("`redundancy` must be a positive integer.", _FIELD)
        if asked > 1 and not _can_be_a_vote(call):
            why = "Calls for this model are votes here, and a" if by_default else "A"
            remedy = f"Send `{HEADER}: 1` for a single answer."
            raise invalid(f"{why} vote is not served for {call.path}. {remedy}", _FIELD)
        if asked * call.choices > (limit := call.gateway.limits.choices):
            raise invalid(f"`n` times `redundancy` is above {limit} (limits.choices).", _FIELD, code="limit_exceeded")
        return asked

    @asynccontextmanager
    async def _vote(self, call: Call, call_next: CallNext, size: int) -> AsyncIterator[Reply]:
        poll, show_all = Poll(size, self._compare), call.requested_route is _REQUEST_CHAT
        tally = poll.tally

        def enough() -> bool:
            return not tally.pending if show_all or self._wait_for_all else tally.decided(majority=self._majority)

        # A plain ballot can be retried however late it fails.
        ballots = call.with_fields(stream=False) if call.route.streams else call.without("stream", "stream_options")
        pool = call.gateway.pool
        having = sum(backend.serves(call.model) or not backend.models_known for backend in pool)
        if self._distinct and 0 < having < size:
            message = f"The call needs {size} different backends, and the model has {having}."
            raise invalid(message, _FIELD, code="too_few_backends")
        await poll.run(ballots, call_next, distinct=self._distinct, enough=enough)

        counts = _counts(poll)
        result = call.record.notes["vote"] = _result(call, poll, counts)
        score = f"{len(tally.winners)}/{size}"
        headers = {"x-llmgate-vote": score, "x-llmgate-vote-backends": str(result["backends"])}
        headers["x-llmgate-vote-ballots"] = ", ".join(f"{name}={count}" for name, count in counts.items())
        answered = [ballot for ballot in poll.ballots if ballot.completion is not None]
        errors = [ballot.error for ballot in poll.ballots if ballot.error]
        if errors and not answered:
            raise errors[0]
        decided = tally.has_majority if self._majority else tally.has_plurality
        if not (decided or show_all):
            raise _split(
                score, headers, len(errors), lost=2 * (len(tally.winners) + len(errors)) > size, majority=self._majority
            )
        winner = poll.ballots[tally.winners[0]] if decided else answered[0]
        assert winner.reply is not None
        answer, dialect = _with_usage(call, winner.reply, answered), call.route.dialect
        if call.stream or call.client.started or call.claim.task:  # The headers may not reach the client.
            answer["llmgate"] = {"vote": score, "backends": result["backends"], "ballots": counts}
        reply = winner.reply.with_headers(headers)
        if show_all:
            responses, majority = [_shown(ballot) for ballot in poll.ballots], answer if decided else None
            yield reply.with_json({"redundancy": size, "majority_response": majority, "responses": responses})
        elif call.stream:
            events = dialect.as_events(answer, include_usage=call.wants_usage) or ()
            yield reply.with_events(events).with_headers({"content-type": dialect.stream_type})
        else:
            yield reply.with_json(answer)


def _can_be_a_vote(call: Call) -> bool:
    in_dialect = call.route.dialect in (OPENAI, ANTHROPIC, RESPONSES, OLLAMA)
    return in_dialect and call.generates and call.route.operation is not COMPACTION


def _with_usage(call: Call, winner: Reply, answered: list[Ballot]) -> Json:
    answer = call.route.dialect.with_usage(winner.json(), call.record.usage)
    if call.route.dialect is OPENAI:  # Its servers report counts of their own too.
        answer["usage"] = usage_object(call.record.usage, [(b.completion or {}).get("usage") for b in answered])
    return answer


def _result(call: Call, poll: Poll, counts: dict[str, int]) -> dict[str, Any]:
    """An empty answer has no say, but where others have one, its server is at fault and is named."""
    winners = poll.tally.winners
    others = [ballot for number, ballot in enumerate(poll.ballots) if number not in winners]
    return {
        "asked": len(poll.ballots),
        "agreed": len(winners),
        "backends": len({attempt.backend for attempt in call.record.attempts if attempt.outcome != "failed"}),
        "winners": [poll.ballots[number].backend for number in winners],
        "dissenters": [b.backend for b in others if b.counted or (winners and b.completion and is_empty(b.completion))],
        "abstained": counts["abstained"],
        "cancelled": counts["cancelled"],
    }


def _counts(poll: Poll) -> dict[str, int]:
    """Each ballot is in one of these. It is cancelled if the vote is decided without it."""
    agreed, counted, cancelled = len(poll.tally.winners), sum(b.counted for b in poll.ballots), poll.tally.pending
    abstained = len(poll.ballots) - cancelled - counted
    return {"agreed": agreed, "dissented": counted - agreed, "abstained": abstained, "cancelled": cancelled}


def _shown(ballot: Ballot) -> dict[str, Any]:
    return OPENAI.error_body(ballot.error) if ballot.error else ballot.completion or {}


def _comparer(extract: str | None, compare: Any) -> Callable[[dict[str, Any]], Hashable | None]:
    if compare is None:
        try:
            pattern = None if extract is None else re.compile(extract)
        except re.error as error:
            raise ConfigError(f"extract is not a regular expression: {error}.") from None
        return lambda completion: meaning(completion, pattern)
    if extract is not None:
        raise ConfigError("give `extract` or `compare`, not both.")
    try:
        function = pkgutil.resolve_name(compare) if isinstance(compare, str) else compare
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"compare must name a function, as in 'module:function': {error}.") from None
    if not callable(function):
        raise ConfigError("compare must be a function, or name one as in 'module:function'.")
    return lambda completion: frozen(function(completion))


def _names(call: Call) -> list[str]:
    """A call that names no model may be served by any."""
    pool = call.gateway.pool
    return [call.requested_model, *pool.names(call.model)] if call.model else list(pool.models())


def _split(score: str, headers: dict[str, str], failed: int, *, lost: bool, majority: bool) -> GatewayError:
    """The vote was `lost` to the servers' faults if the ballots that failed could have decided it."""
    failures = f", and {failed} failed" if failed else ""
    message = (
        f"The vote found no majority: the most ballots that agreed were {score}{failures}. "
        "Send temperature 0, or have the operator set `extract` to compare less of each answer"
    ) + (', or `require = "plurality"`.' if majority else ".")
    error = GatewayError(502, message, code="no_majority", headers=headers | {"x-should-retry": "false"})
    error.by_caller = not (failed and lost)
    return error
