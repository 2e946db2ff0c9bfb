"""Each caller's totals. Whatever changes them or reserves against them locks the account first."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import BindParameter, Connection, bindparam, select, text

from llmgate_ledger.pricing import Policy
from llmgate_ledger.tables import accounts, months, reservations

_CALLERS: BindParameter[list[str]] = bindparam("callers", expanding=True)
_OPEN = text("INSERT INTO ledger_accounts (caller, balance, spent) VALUES (:caller, 0, 0) ON CONFLICT DO NOTHING")
_TOTALS = select(accounts).where(accounts.c.caller.in_(_CALLERS)).order_by(accounts.c.caller)
_LOCKED_TOTALS = _TOTALS.with_for_update()
_MONTHS = select(months).where(months.c.caller.in_(_CALLERS), months.c.month.in_(bindparam("months", expanding=True)))
_RESERVATIONS = select(reservations).where(reservations.c.caller.in_(_CALLERS))
_SAVE_TOTALS = text("UPDATE ledger_accounts SET balance = :balance, spent = :spent WHERE caller = :caller")
_SAVE_MONTH = text(
    "INSERT INTO ledger_months (caller, month, spent) VALUES (:caller, :month, :spent) "
    "ON CONFLICT (caller, month) DO UPDATE SET spent = excluded.spent"
)


class Limit(NamedTuple):
    name: str
    funds: int
    reserved: int

    @property
    def free(self) -> int:
        return self.funds - self.reserved


@dataclass
class Account:
    balance: int = 0
    spent: int = 0
    spent_in: dict[str, int] = field(default_factory=dict)
    """By month, for those that were asked for."""
    _reserved_in: Counter[str] = field(default_factory=Counter)
    _reservations: dict[str, tuple[str, int]] = field(default_factory=dict)

    @property
    def reserved(self) -> int:
        return self._reserved_in.total()

    def limits(self, policy: Policy, month: str) -> Iterator[Limit]:
        if policy.prepaid:
            yield Limit("balance", self.balance, self.reserved)
        if policy.monthly_budget is not None:
            yield Limit("budget", policy.monthly_budget - self.spent_in.get(month, 0), self._reserved_in[month])

    def hold(self, call_id: str, month: str, amount: int) -> None:
        self._reservations[call_id] = month, amount
        self._reserved_in[month] += amount

    def release(self, call_id: str) -> int:
        month, amount = self._reservations.pop(call_id, ("", 0))
        self._reserved_in[month] -= amount
        return amount

    def charge(self, amount: int, month: str) -> None:
        self.balance -= amount
        self.spent += amount
        self.spent_in[month] = self.spent_in.get(month, 0) + amount


def lock(connection: Connection, callers: Collection[str], in_months: Collection[str] = ()) -> dict[str, Account]:
    """Until the transaction ends. Every worker locks in the same order, so none can deadlock."""
    connection.execute(_OPEN, [{"caller": caller} for caller in sorted(callers)])
    return read(connection, callers, in_months, locking=True)


def save(connection: Connection, locked: Mapping[str, Account]) -> None:
    totals = [{"caller": caller, "balance": own.balance, "spent": own.spent} for caller, own in locked.items()]
    connection.execute(_SAVE_TOTALS, totals)
    monthly = [
        {"caller": caller, "month": month, "spent": spent}
        for caller, account in locked.items()
        for month, spent in account.spent_in.items()
    ]
    if monthly:
        connection.execute(_SAVE_MONTH, monthly)


def read(
    connection: Connection, callers: Collection[str], in_months: Collection[str], *, locking: bool = False
) -> dict[str, Account]:
    found = {caller: Account() for caller in callers}
    wanted = {"callers": list(callers)}
    for caller, balance, spent in connection.execute(_LOCKED_TOTALS if locking else _TOTALS, wanted):
        found[caller] = Account(balance, spent)
    if in_months:
        for caller, month, spent in connection.execute(_MONTHS, wanted | {"months": list(in_months)}):
            found[caller].spent_in[month] = spent
    for call_id, caller, _, month, amount in connection.execute(_RESERVATIONS, wanted).all():
        found[caller].hold(call_id, month, amount)
    return found
