"""A top-up is pending until an admin confirms or cancels it. No real money moves here."""

import secrets
import time
from typing import Any

from msgspec import Struct, structs
from sqlalchemy import Connection, func, select

from llmgate import GatewayError
from llmgate_ledger import accounts, money
from llmgate_ledger.entries import day_of, moment_of
from llmgate_ledger.names import storable
from llmgate_ledger.tables import entries, top_ups

MOST_PENDING = 20
# People copy a reference into a bank's form, so no two of these look alike.
_LETTERS = "23456789ABCDEFGHJKMNPQRSTUVWXYZ"


class TopUp(Struct, frozen=True):
    reference: str
    caller: str
    status: str
    amount: int
    opened: float
    closed: float | None = None
    closed_by: str | None = None

    def describe(self, currency: str) -> dict[str, Any]:
        return {
            "reference": self.reference,
            "caller": self.caller,
            "amount": money.show(self.amount),
            "currency": currency,
            "status": self.status,
            "opened": moment_of(self.opened),
        }


def request(connection: Connection, caller: str, amount: int) -> TopUp:
    accounts.lock(connection, [caller])
    waiting = select(func.count()).select_from(top_ups).filter_by(status="pending", caller=caller)
    if connection.execute(waiting).scalar_one() >= MOST_PENDING:
        message = f"This caller has {MOST_PENDING} pending top-ups. An admin must confirm or cancel one first."
        raise GatewayError(409, message, code="too_many_top_ups")
    return _open(connection, caller, amount)


def credit(connection: Connection, caller: str, amount: int, admin: str) -> TopUp:
    """Opens one and confirms it."""
    return confirm(connection, _open(connection, caller, amount).reference, admin)


def find(connection: Connection, reference: str, caller: str | None = None) -> TopUp:
    query = select(top_ups).filter_by(reference=storable(reference.strip().upper()))
    row = connection.execute(query).mappings().first()
    if row is None or caller not in (None, row["caller"]):
        raise GatewayError(404, f"There is no top-up {reference[:40]!r}.", code="top_up_not_found")
    return TopUp(**row)


def pending(connection: Connection) -> list[TopUp]:
    query = select(top_ups).filter_by(status="pending").order_by(top_ups.c.opened)
    return [TopUp(**row) for row in connection.execute(query).mappings()]


def confirm(connection: Connection, reference: str, admin: str) -> TopUp:
    top_up, locked = _locked(connection, reference, "confirmed")
    if top_up.status == "confirmed":
        return top_up
    account = locked.callers[top_up.caller]
    account.balance += top_up.amount
    if account.balance + account.spent > money.LARGEST_TOTAL:
        message = f"A caller's top-ups can add up to at most {money.show(money.LARGEST_TOTAL)}."
        raise GatewayError(409, message, code="account_full")
    accounts.save(connection, locked)
    now = time.time()
    entry = {"id": top_up.reference, "kind": "top_up", "caller": top_up.caller, "at": now, "day": day_of(now)}
    connection.execute(entries.insert().values(**entry, amount=top_up.amount, waived=0, path="", model="", outcome=""))
    return _close(connection, top_up, "confirmed", admin)


def cancel(connection: Connection, reference: str, admin: str) -> TopUp:
    top_up, _ = _locked(connection, reference, "cancelled")
    return top_up if top_up.status == "cancelled" else _close(connection, top_up, "cancelled", admin)


def _open(connection: Connection, caller: str, amount: int) -> TopUp:
    reference = "TU" + "".join(secrets.choice(_LETTERS) for _ in range(14))
    top_up = TopUp(reference, caller, "pending", amount, time.time())
    connection.execute(top_ups.insert(), structs.asdict(top_up))
    return top_up


def _locked(connection: Connection, reference: str, outcome: str) -> tuple[TopUp, accounts.Totals]:
    caller = find(connection, reference).caller
    locked = accounts.lock(connection, [caller])
    top_up = find(connection, reference)  # Another admin may have closed it while we waited for the lock.
    if top_up.status not in ("pending", outcome):
        raise GatewayError(409, f"Top-up {top_up.reference} is already {top_up.status}.", code="top_up_closed")
    return top_up, locked


def _close(connection: Connection, top_up: TopUp, status: str, admin: str) -> TopUp:
    changes = {"status": status, "closed": time.time(), "closed_by": admin}
    connection.execute(top_ups.update().filter_by(reference=top_up.reference).values(changes))
    return structs.replace(top_up, **changes)
