"""Reserves funds for one call of a limited caller, and caps the call's output to fit them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from llmgate import Backend, BackendError, Call, CallNext, Failure, GatewayError, Once, Reply, Retry, invalid
from llmgate.protocol import BYTES_PER_TOKEN
from llmgate_ledger.accounts import Limit
from llmgate_ledger.entries import month_of
from llmgate_ledger.media import Media
from llmgate_ledger.names import storable
from llmgate_ledger.pricing import Policy, Pricing, only_model
from llmgate_ledger.rates import Rate, highest
from llmgate_ledger.refusals import out_of_funds
from llmgate_ledger.reserving import FundsRequest
from llmgate_ledger.service import Service

MOST_TOKENS = 1_000_000_000


class Reservation:
    def __init__(
        self, call: Call, policy: Policy, media: Media, pricing: Pricing, service: Service, max_output: int
    ) -> None:
        self._call = call
        self._policy = policy
        self._media = media
        self._pricing = pricing
        self._service = service
        self._max_tokens = min(call.max_tokens or max_output, MOST_TOKENS)
        self._caps: Once[int | None] = Once()
        """By model and rate. Where output is free there is none."""
        self._rates: dict[str, Rate | None] = {}
        self._highest_caps: dict[str, int] = {}
        self.may_hold_funds = False

    async def reserve(self) -> None:
        pool = self._call.gateway.pool
        model = self._call.model or only_model(pool)
        # A model that no backend has is the core's to refuse, or to replace with a fallback.
        if not model or self._highest_rate(model) or any(backend.serves(model) for backend in pool):
            await self._cap(model, self._highest_rate(model))

    def priced(self, call: Call, backends: Sequence[Backend]) -> Sequence[Backend]:
        """Those that have a price. If no backend has one it keeps all, so that `attempt` can say why it refuses."""
        priced = [backend for backend in backends if self._rate_on(call, backend)]
        return priced if priced or self._highest_rate(call.model) else backends

    def _rate_on(self, call: Call, backend: Backend) -> Rate | None:
        names = call.gateway.pool.names(call.model or only_model([backend]))
        return self._pricing.rate(*names, backend=backend.name, unit=self._media.unit)

    @asynccontextmanager
    async def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> AsyncIterator[Reply]:
        model, rate = call.model or only_model([backend]), self._rate_on(call, backend)
        if rate and rate != self._highest_rate(model):  # The backend may have joined the pool since.
            rate = self._rates[model] = highest([rate, self._highest_rate(model)])
        cap = await self._cap(model, rate)
        async with AsyncExitStack() as stack:
            try:
                reply = await stack.enter_async_context(call_next(call if cap is None else call.with_max_tokens(cap)))
            except BackendError as error:
                ours = cap is not None and call.max_tokens is None
                if not (ours and error.failure is Failure.OVERFLOW and backend.server_kind.refuses_cap_past_context):
                    raise
                reply = await stack.enter_async_context(call_next(call))  # Less room is left than the cap allows.
            yield reply

    def billable(self, model: str, task: str | None) -> int | None:
        """The most tokens to pay for in each answer. A task may join a try that began when the funds allowed more."""
        cap = self._highest_caps.get(model)
        return self._max_tokens if cap and task else cap

    def _highest_rate(self, model: str) -> Rate | None:
        if model not in self._rates:
            self._rates[model] = self._pricing.highest_rate(self._call.gateway.pool, model, self._media.unit)
        return self._rates[model]

    async def _cap(self, model: str, rate: Rate | None) -> int | None:
        """A fallback has a price of its own, so the reservation may have to grow."""
        if cap := await self._caps(f"{model} {rate}", lambda: self._reserve_for(model, rate)):
            self._highest_caps[model] = max(cap, self._highest_caps.get(model, 0))
        return cap

    async def _reserve_for(self, model: str, rate: Rate | None) -> int | None:
        request = self._funds_request(model, rate)
        if not request.cost(request.max_tokens):
            return None
        self.may_hold_funds = True
        grant = await self._service.reserve(request)
        if grant.tokens is None:
            refusal = self._refusal(request, grant.tightest)
            self.may_hold_funds = request.has_other_ballots or not refusal.retry & Retry.WAIT
            raise refusal
        return grant.tokens if request.per_token else None

    def _funds_request(self, model: str, rate: Rate | None) -> FundsRequest:
        call = self._call
        if not model:
            raise invalid("Name a `model`, so that the call has a price.", "model", code="no_price")
        if rate is None:
            kind = f" for each {self._media.unit}" if self._media.unit else ""
            message = f"The model {model!r} has no price{kind}, so a caller with a balance or a budget cannot use it."
            raise GatewayError(403, message, code="no_price", param="model")
        estimate, stated = call.estimate(1), call.max_tokens
        answers = estimate.completion_tokens // (stated or 1)
        # Digits and rare scripts can take a token for each byte.
        prompt = estimate.prompt_tokens * BYTES_PER_TOKEN * max(rate.input, rate.cached_input)
        return FundsRequest(
            id=call.id,
            caller=storable(call.caller.name),
            policy=self._policy,
            month=month_of(call.record.started),
            prompt=prompt + self._media.quantity * rate.unit,
            per_token=answers * rate.output,
            min_tokens=self._max_tokens if stated else 1,
            max_tokens=self._max_tokens,
            can_wait=call.claim.background,
            has_other_ballots=call.claim.copies > 1 and bool(self._caps.results),
        )

    def _refusal(self, request: FundsRequest, limit: Limit) -> GatewayError:
        if request.can_wait and request.tokens_for(limit.funds) is not None:
            message = f"Running calls have reserved {self._pricing.show(limit.reserved)} of the {limit.name}."
            code, retry = "funds_reserved", Retry.WAIT
            if self._caps.results:  # A timed retry would hold funds at the first model again.
                code, retry = "fallback_funds_reserved", Retry.AFTER_OTHER_CALLS
            return GatewayError(429, message, code=code, retry=retry, retry_after=1)
        return out_of_funds(self._call, self._media, request, limit, self._pricing)
