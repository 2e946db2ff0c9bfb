"""The totals of each caller and team. Whatever changes them or reserves against them locks them first."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sqlalchemy import BindParameter, Connection, bindparam, select, text

from llmgate_ledger import money
from llmgate_ledger.pricing import Policy
from llmgate_ledger.tables import accounts, months, reservations, team_months

_NAMES: BindParameter[list[str]] = bindparam("names", expanding=True)
_IN_MONTHS: BindParameter[list[str]] = bindparam("months", expanding=True)
_HELD = select(reservations.c.id, reservations.c.month, reservations.c.amount)

_OPEN = text("INSERT INTO ledger_accounts (caller, balance, spent) VALUES (:caller, 0, 0) ON CONFLICT DO NOTHING")
_TOTALS = select(accounts).where(accounts.c.caller.in_(_NAMES)).order_by(accounts.c.caller)
_LOCKED_TOTALS = _TOTALS.with_for_update()
_MONTHS = select(months).where(months.c.caller.in_(_NAMES), months.c.month.in_(_IN_MONTHS))
_RESERVATIONS = _HELD.add_columns(reservations.c.caller).where(reservations.c.caller.in_(_NAMES))
_SAVE_TOTALS = text(
    "UPDATE ledger_accounts SET balance = :balance, spent = :spent, team = :team, given_budget = :given_budget "
    "WHERE caller = :caller"
)
_SAVE_MONTH = text(
    "INSERT INTO ledger_months (caller, month, spent) VALUES (:name, :month, :spent) "
    "ON CONFLICT (caller, month) DO UPDATE SET spent = excluded.spent"
)

_OPEN_TEAM = text(
    "INSERT INTO ledger_team_months (team, month, spent) VALUES (:team, :month, 0) ON CONFLICT DO NOTHING"
)
_TEAM_MONTHS = (
    select(team_months)
    .where(team_months.c.team.in_(_NAMES), team_months.c.month.in_(_IN_MONTHS))
    .order_by(team_months.c.team, team_months.c.month)
)
_LOCKED_TEAM_MONTHS = _TEAM_MONTHS.with_for_update()
_TEAM_RESERVATIONS = _HELD.add_columns(reservations.c.team).where(reservations.c.team.in_(_NAMES))
_SAVE_TEAM_MONTH = text("UPDATE ledger_team_months SET spent = :spent WHERE team = :name AND month = :month")


class Limit(NamedTuple):
    name: Literal["balance", "budget", "team's budget"]
    funds: int
    reserved: int

    @property
    def free(self) -> int:
        return self.funds - self.reserved


@dataclass(kw_only=True)
class Spending:
    """A caller's or a team's."""

    spent_in: Counter[str] = field(default_factory=Counter)
    """By month, for those that were asked for."""
    reserved_in: Counter[str] = field(default_factory=Counter)
    _reservations: dict[str, tuple[str, int]] = field(default_factory=dict)

    def hold(self, call_id: str, month: str, amount: int) -> None:
        self._reservations[call_id] = month, amount
        self.reserved_in[month] += amount

    def release(self, call_id: str) -> int:
        month, amount = self._reservations.pop(call_id, ("", 0))
        self.reserved_in[month] -= amount
        return amount


@dataclass
class Account(Spending):
    balance: int = 0
    spent: int = 0
    team: str = ""
    given_budget: int | None = None
    """Both are as of its latest call, for a caller that no authenticator can list."""

    @property
    def reserved(self) -> int:
        return self.reserved_in.total()


class Payer(NamedTuple):
    """A caller's account with its team's spending, which change together."""

    account: Account
    team: Spending

    def limits(self, policy: Policy, month: str) -> Iterator[Limit]:
        own, team = self
        if policy.prepaid:
            yield Limit("balance", own.balance, own.reserved)
        if policy.monthly_budget is not None:
            yield Limit("budget", policy.monthly_budget - own.spent_in[month], own.reserved_in[month])
        if policy.team_budget is not None:
            yield Limit("team's budget", policy.team_budget - team.spent_in[month], team.reserved_in[month])

    def room(self, month: str) -> int:
        """What can be charged before a total overflows."""
        return money.LARGEST_TOTAL - max(self.account.spent, self.team.spent_in[month])

    def hold(self, call_id: str, month: str, amount: int) -> None:
        self.account.hold(call_id, month, amount)
        self.team.hold(call_id, month, amount)

    def release(self, call_id: str) -> int:
        self.team.release(call_id)
        return self.account.release(call_id)

    def charge(self, amount: int, month: str) -> None:
        self.account.balance -= amount
        self.account.spent += amount
        self.account.spent_in[month] += amount
        self.team.spent_in[month] += amount


class Totals(NamedTuple):
    callers: dict[str, Account]
    teams: dict[str, Spending]

    def payer(self, caller: str, team: str) -> Payer:
        return Payer(self.callers[caller], self.teams[team] if team else Spending())


def lock(
    connection: Connection, callers: Collection[str], in_months: Collection[str] = (), teams: Collection[str] = ()
) -> Totals:
    """Until the transaction ends. Every worker locks callers and then teams, each in order, so none can deadlock."""
    connection.execute(_OPEN, [{"caller": caller} for caller in sorted(callers)])
    locked = read_callers(connection, callers, in_months, locking=True)
    if rows := [{"team": team, "month": month} for team in sorted(teams) if team for month in sorted(in_months)]:
        connection.execute(_OPEN_TEAM, rows)
    return Totals(locked, read_teams(connection, teams, in_months, locking=True))


def save(connection: Connection, locked: Totals) -> None:
    totals = [
        {"caller": name, "balance": own.balance, "spent": own.spent, "team": own.team, "given_budget": own.given_budget}
        for name, own in locked.callers.items()
    ]
    connection.execute(_SAVE_TOTALS, totals)
    for statement, spenders in ((_SAVE_MONTH, locked.callers), (_SAVE_TEAM_MONTH, locked.teams)):
        monthly = [
            {"name": name, "month": month, "spent": spent}
            for name, spending in spenders.items()
            for month, spent in spending.spent_in.items()
        ]
        if monthly:
            connection.execute(statement, monthly)


def read_callers(
    connection: Connection, callers: Collection[str], in_months: Collection[str], *, locking: bool = False
) -> dict[str, Account]:
    found = {caller: Account() for caller in callers}
    wanted = {"names": list(callers)}
    for caller, *totals in connection.execute(_LOCKED_TOTALS if locking else _TOTALS, wanted):
        found[caller] = Account(*totals)
    if in_months:
        for caller, month, spent in connection.execute(_MONTHS, wanted | {"months": list(in_months)}):
            found[caller].spent_in[month] = spent
    for call_id, month, amount, caller in connection.execute(_RESERVATIONS, wanted).all():
        found[caller].hold(call_id, month, amount)
    return found


def read_teams(
    connection: Connection, teams: Collection[str], in_months: Collection[str], *, locking: bool = False
) -> dict[str, Spending]:
    if not (found := {team: Spending() for team in teams if team}):
        return found
    wanted, query = {"names": list(found)}, _LOCKED_TEAM_MONTHS if locking else _TEAM_MONTHS
    for team, month, spent in connection.execute(query, wanted | {"months": list(in_months)}):
        found[team].spent_in[month] = spent
    for call_id, month, amount, team in connection.execute(_TEAM_RESERVATIONS, wanted).all():
        found[team].hold(call_id, month, amount)
    return found
