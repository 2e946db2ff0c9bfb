"""Turns entries into rows and charges, once each however often they are posted."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import BindParameter, Connection, bindparam, select

from llmgate_ledger import accounts, money, tables
from llmgate_ledger.accounts import Account
from llmgate_ledger.entries import Entry, day_of, month_of

Row = dict[str, Any]

_IDS: BindParameter[list[str]] = bindparam("ids", expanding=True)
_POSTED = select(tables.entries.c.id).where(tables.entries.c.id.in_(_IDS))
_RELEASE = tables.reservations.delete().where(tables.reservations.c.id.in_(_IDS))


def posted(connection: Connection, ids: Collection[str]) -> set[str]:
    """Those that have an entry. The answer holds for as long as their accounts are locked."""
    return set(connection.scalars(_POSTED, {"ids": list(ids)}).all())


def post(connection: Connection, entries: Sequence[Entry]) -> int:
    """Returns how many were new."""
    locked = accounts.lock(connection, {e.caller for e in entries}, {month_of(e.started) for e in entries})
    by_id = {entry.id: entry for entry in entries}
    for known in posted(connection, by_id):
        del by_id[known]
    if not by_id:
        return 0
    entry_rows: list[Row] = []
    share_rows: list[Row] = []
    for entry in by_id.values():
        cost = sum(work.cost for work in entry.work)
        charged = _charge(locked[entry.caller], entry, cost)
        entry_rows.append(_entry_row(entry, charged, waived=min(cost - charged, money.LARGEST)))
        share_rows.extend(_share_rows(entry, charged, in_full=charged == cost))
    connection.execute(tables.entries.insert(), entry_rows)
    if share_rows:
        connection.execute(tables.shares.insert(), share_rows)
    connection.execute(_RELEASE, {"ids": list(by_id)})
    accounts.save(connection, locked)
    return len(by_id)


def _charge(account: Account, entry: Entry, cost: int) -> int:
    """A call that outgrew its reservation pays the rest only from what no other call has reserved."""
    month, reserved = month_of(entry.started), account.release(entry.id)
    limits = [max(limit.free, reserved) for limit in account.limits(entry.terms, month)]
    charged = min(cost, money.LARGEST_TOTAL - account.spent, *limits)
    account.charge(charged, month)
    return charged


def _entry_row(entry: Entry, charged: int, waived: int) -> Row:
    return {
        "id": entry.id,
        "kind": "call",
        "caller": entry.caller,
        "at": entry.started,
        "day": day_of(entry.started),
        "path": entry.path,
        "model": entry.model,
        "outcome": entry.outcome,
        "amount": -charged,
        "waived": waived,
    }


def _share_rows(entry: Entry, charged: int, *, in_full: bool) -> Iterator[Row]:
    """Tokens are split as the money is, so that any grouping of these rows adds up to the same totals."""
    costs = [work.cost for work in entry.work]
    amounts = costs if in_full else money.split(charged, costs)
    for attempt, (work, amount) in enumerate(zip(entry.work, amounts, strict=True)):
        weights = [weight for _, _, weight in work.shares]
        totals = work.input_tokens - work.cached_tokens, work.cached_tokens, work.output_tokens, amount
        parts = zip(work.shares, *(money.split(total, weights) for total in totals), strict=True)
        for (member, owner, _), computed, cached, output, earned in parts:
            yield {
                "entry": entry.id,
                "attempt": attempt,
                "member": member,
                "backend": work.backend,
                "owner": owner,
                "model": work.model,
                "outcome": work.outcome,
                "input_tokens": computed + cached,
                "cached_tokens": cached,
                "output_tokens": output,
                "estimated": work.estimated,
                "amount": earned,
            }
