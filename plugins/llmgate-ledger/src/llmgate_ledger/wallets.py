"""What each caller has left, as the wallet route and `balances` show it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, select

from llmgate import Caller
from llmgate_ledger import accounts, money, tables
from llmgate_ledger.accounts import Account, Totals
from llmgate_ledger.entries import month_of
from llmgate_ledger.formats import Table
from llmgate_ledger.names import storable
from llmgate_ledger.pricing import Policies, Policy
from llmgate_ledger.reports import paged, total

_FIGURES = ["balance", "spent", "reserved", "waived", "budget_left", "team_budget_left"]


def wallets(
    connection: Connection, policies: Policies, callers: Mapping[str, Caller | Sequence[Caller]]
) -> list[dict[str, Any]]:
    """Each name comes with the caller who asks, or else with what the authenticators list under it."""
    month = month_of(time.time())
    found = accounts.read_callers(connection, callers, [month])
    policy_of = {
        name: policies.of(known) if isinstance(known, Caller) else _latest_policy(policies, name, found[name], known)
        for name, known in callers.items()
    }
    totals = Totals(found, accounts.read_teams(connection, {policy.team for policy in policy_of.values()}, [month]))
    described = []
    for name, policy in policy_of.items():
        account, team = payer = totals.payer(name, policy.team)
        left = {limit.name: max(limit.funds, 0) for limit in payer.limits(policy, month)}
        described.append(
            {
                "caller": name,
                "balance": money.show(min(left.values()) if left and not policy.prepaid else account.balance),
                "spent": money.show(account.spent),
                "reserved": money.show(account.reserved),
                "prepaid": policy.prepaid,
                "monthly_budget": _shown(policy.monthly_budget),
                "spent_this_month": money.show(account.spent_in[month]),
                "budget_left": _shown(left.get("budget")),
                "team": policy.team or None,
                "team_budget": _shown(policy.team_budget),
                "team_spent_this_month": _shown(team.spent_in[month] if policy.team else None),
                "team_budget_left": _shown(left.get("team's budget")),
            }
        )
    return described


def balances(connection: Connection, policies: Policies, callers: Sequence[Caller]) -> Table:
    listed: dict[str, list[Caller]] = {}
    for caller in callers:
        listed.setdefault(storable(caller.name), []).append(caller)
    names = tables.accounts.c.caller
    waived = select(total(tables.entries.c.waived)).where(tables.entries.c.caller == names).scalar_subquery()

    def rows() -> Iterator[list[Any]]:
        for page in paged(connection, select(names, waived).order_by(names)):
            described = wallets(connection, policies, {name: listed.get(name, ()) for name, _ in page})
            for wallet, (name, amount) in zip(described, page, strict=True):
                wallet["waived"] = money.show(amount)
                yield [name, wallet["team"], *(wallet[figure] for figure in _FIGURES)]

    return Table(["caller", "team"], _FIGURES, rows())


def _latest_policy(policies: Policies, name: str, account: Account, keys: Sequence[Caller]) -> Policy:
    """That of a key in the team of its latest call, or else what that call had."""
    key = next((key for key in keys if account.team in ("", storable(key.team or ""))), None)
    return policies.of(key) if key else policies.of_name(name, account.team, account.given_budget)


def _shown(amount: int | None) -> str | None:
    return None if amount is None else money.show(amount)
