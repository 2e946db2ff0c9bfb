"""The options and the hooks."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from llmgate import (
    Backend,
    Call,
    CallNext,
    ConfigError,
    Count,
    Endpoint,
    Gateway,
    GatewayError,
    Record,
    Reply,
    Replying,
    Stage,
    checked,
    hookimpl,
)
from llmgate_ledger import checking, media, money, own_use
from llmgate_ledger.database import Database
from llmgate_ledger.entries import Entry, entry_of
from llmgate_ledger.location import Location
from llmgate_ledger.money import Amount
from llmgate_ledger.pricing import BackendOptions, CallerOptions, Policies, Pricing, TeamOptions
from llmgate_ledger.rates import Price
from llmgate_ledger.reservation import Reservation
from llmgate_ledger.routes import Routes
from llmgate_ledger.service import Service
from llmgate_ledger.spool import Spool
from llmgate_ledger.store import Store

# Keys of `call.shared`.
_RESERVATION, _MEDIA, _HAS_ENTRY = "ledger.reservation", "ledger.media", "ledger.has_entry"


class Ledger:
    """Prices each call, and keeps the balances and budgets of callers and teams."""

    stage = Stage.GUARD
    enforces_budgets = True

    @checked
    def __init__(
        self,
        url: str = "sqlite:///ledger.db",
        currency: str = "USD",
        prices: Mapping[str, Price] | None = None,
        prepaid: bool = False,
        monthly_budget: Amount | None = None,
        callers: Mapping[str, CallerOptions] | None = None,
        max_output: Count = 4096,
        payment_instructions: str = "Ask the operator to confirm top-up {reference}.",
        largest_top_up: Amount = 1_000_000,
        spool: Path | None = None,
        timeout: Annotated[float, Meta(gt=0, le=3600)] = 5,
        lease: Annotated[float, Meta(ge=2, le=86400)] = 30,
        teams: Mapping[str, TeamOptions] | None = None,
        backends: Mapping[str, BackendOptions] | None = None,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9 _-]{0,31}", currency):
            raise ConfigError("`currency` must be a short name, such as USD or credits.")
        default = CallerOptions(prepaid=prepaid, monthly_budget=monthly_budget)
        try:
            self.pricing = Pricing(currency, prices or {}, backends or {})
            self.policies = Policies(default, callers or {}, teams or {})
            self.largest_top_up = money.parse(largest_top_up, "largest_top_up")
        except GatewayError as error:
            raise ConfigError(str(error)) from None
        self._location = Location(url)
        self._max_output = max_output
        self._instructions = payment_instructions
        self._spool = spool or self._location.spool_name()
        self._timeout = timeout
        self._lease = lease
        self._service: Service | None = None

    def store(self, directory: Path) -> Store:
        """Not yet connected. Relative paths are taken from `directory`."""
        database = Database(self._location, directory, self.pricing.currency, self._timeout)
        return Store(database, Spool(directory / self._spool))

    def missing_file(self, directory: Path) -> Path | None:
        path = Path(self._location.url(directory).database or "")
        return path if self._location.is_sqlite and not path.exists() else None

    @hookimpl
    @asynccontextmanager
    async def lifespan(self, gateway: Gateway) -> AsyncIterator[None]:
        store = await asyncio.to_thread(self.store, gateway.directory)  # It imports the driver.
        self._service = Service(store, timeout=self._timeout, lease=self._lease, reserves=self.policies.limit_anyone)
        async with self._service.running():
            yield

    @hookimpl
    def handle(self, call: Call, call_next: CallNext) -> Replying:
        return self._account_for(call, call_next) if call.route.gated else call_next(call)

    @hookimpl
    def route(self, call: Call, backends: Sequence[Backend]) -> Sequence[Backend]:
        reservation: Reservation | None = call.shared.get(_RESERVATION)
        return reservation.priced(call, backends) if reservation and self.pricing.backends else backends

    @hookimpl
    def attempt(self, call: Call, backend: Backend, call_next: CallNext) -> Replying:
        reservation: Reservation | None = call.shared.get(_RESERVATION)
        return reservation.attempt(call, backend, call_next) if reservation else call_next(call)

    @hookimpl
    def observe(self, record: Record, call: Call) -> None:
        """Adds an interrupted call's entry. Only its finished record says whether it failed or was cancelled."""
        if not call.route.gated or record.caller is None or _HAS_ENTRY in call.shared:
            return
        # A task that was told to wait will come again. It needs an entry only for what it did, or to free its funds.
        reservation: Reservation | None = call.shared.get(_RESERVATION)
        if not record.only_postponed or (reservation and reservation.may_hold_funds):
            self._running_service().add_entry(self._entry(call, record.outcome))

    @hookimpl
    def endpoints(self) -> list[Endpoint]:
        routes = Routes(self.pricing, self.policies, self._running_service, self._instructions, self.largest_top_up)
        return routes.endpoints()

    @hookimpl
    async def status(self) -> dict[str, Any]:
        running = await self._service.status() if self._service else {}
        return {"database": str(self._location), "currency": self.pricing.currency} | running

    @hookimpl
    async def account(self, call: Call) -> dict[str, list[Any]]:
        describe = partial(own_use.describe, policies=self.policies, caller=call.caller, currency=self.pricing.currency)
        return await self._running_service().report(describe)

    @hookimpl
    async def check(self, gateway: Gateway) -> list[str]:
        return list(checking.warnings(gateway, await gateway.callers(), self.pricing, self.policies))

    @asynccontextmanager
    async def _account_for(self, call: Call, call_next: CallNext) -> AsyncIterator[Reply]:
        service = self._running_service()
        call.shared[_MEDIA] = asked = await media.requested(call)
        if (policy := self.policies.of(call.caller)).limited:
            reservation = Reservation(call, policy, asked, self.pricing, service, self._max_output)
            call.shared[_RESERVATION] = reservation
            await reservation.reserve()
        async with call_next(call.with_metering()) as reply:
            call.shared[_MEDIA] = media.answered(asked, reply)
            yield reply
        # The slot is free by now, and the client's answer has not ended: every whole answer gets an entry.
        entry = self._entry(call, _outcome(reply))
        call.shared[_HAS_ENTRY] = True
        await service.add_entry_and_wait(entry)

    def _entry(self, call: Call, outcome: str) -> Entry:
        reservation: Reservation | None = call.shared.get(_RESERVATION)
        policy, used = self.policies.of(call.caller), call.shared.get(_MEDIA, media.NO_MEDIA)
        entry = entry_of(call, outcome, self.pricing, policy, used, reservation.billable if reservation else None)
        if not all(attempt.unpriced for attempt in entry.attempts):
            amount = money.show(sum(attempt.cost for attempt in entry.attempts))
            call.record.notes["cost"] = {"amount": amount, "currency": self.pricing.currency}
        return entry

    def _running_service(self) -> Service:
        if self._service is None:
            raise GatewayError(503, "The ledger has not started.", code="ledger_unavailable")
        return self._service


def _outcome(reply: Reply) -> str:
    if reply.status >= 400:
        return "failed"
    # Code in this process can leave a stream unread without raising anything.
    return "cancelled" if reply.attempt and reply.attempt.outcome == "cancelled" else "ok"
