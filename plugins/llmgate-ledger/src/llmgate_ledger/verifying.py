"""Checks every total against the entries. Each check is one statement, so it holds while workers write."""

from collections.abc import Iterator

from sqlalchemy import Connection, select, union_all

from llmgate_ledger import money
from llmgate_ledger.reports import GROUPS, total
from llmgate_ledger.tables import accounts, entries, months, shares, team_months


def discrepancies(connection: Connection) -> Iterator[str]:
    caller, team, amount, month = entries.c.caller, entries.c.team, entries.c.amount, GROUPS["month"].label("month")
    spending = entries.c.kind != "top_up"
    charges = select(caller, amount).where(spending)
    checks = {
        "{}: the balance": (select(caller, amount), select(accounts.c.caller, -accounts.c.balance)),
        "{}: the total spent": (charges, select(accounts.c.caller, accounts.c.spent)),
        "{}: the spending in {}": (select(caller, month, amount).where(spending), select(months)),
        "team {}: the spending in {}": (select(team, month, amount).where(spending, team != ""), select(team_months)),
        "{}: the sum of the shares": (
            charges,
            select(caller, shares.c.amount).join_from(entries, shares, shares.c.entry == entries.c.id),
        ),
    }
    for what, sides in checks.items():
        *keys, amounts = union_all(*sides).subquery().c
        gap = total(amounts)
        for *names, difference in connection.execute(select(*keys, gap).group_by(*keys).having(gap != 0)):
            yield f"{what.format(*names)} differs from the entries by {money.show(abs(difference))}"

    call = entries.alias()
    excess = total(amount) + call.c.amount
    refunds = select(call.c.caller, call.c.id, excess).join_from(entries, call, entries.c.refunded_call == call.c.id)
    overpaid = refunds.group_by(call.c.caller, call.c.id, call.c.amount).having(excess > 0)
    for name, call_id, difference in connection.execute(overpaid):
        yield f"{name}: the refunds of {call_id} exceed its charge by {money.show(difference)}"
