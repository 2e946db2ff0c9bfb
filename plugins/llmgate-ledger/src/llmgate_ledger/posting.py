"""Turns entries into rows and charges, once each however often they are posted."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import BindParameter, Connection, bindparam, select

from llmgate_ledger import accounts, money, tables
from llmgate_ledger.accounts import Payer
from llmgate_ledger.entries import Entry, day_of, month_of

Row = dict[str, Any]
Paid = Counter[tuple[str, str | None]]
"""By caller and task. It is 0 where there is no task."""

_MOST_PARAMETERS = 900
_IDS: BindParameter[list[str]] = bindparam("ids", expanding=True)
_POSTED = select(tables.entries.c.id).where(tables.entries.c.id.in_(_IDS))
_PAID = (
    select(tables.entries.c.caller, tables.shares.c.task, tables.shares.c.amount)
    .join_from(tables.shares, tables.entries, tables.shares.c.entry == tables.entries.c.id)
    .where(tables.shares.c.task.in_(_IDS))
)
_RELEASE = tables.reservations.delete().where(tables.reservations.c.id.in_(_IDS))


def posted(connection: Connection, ids: Collection[str]) -> set[str]:
    """Those that have an entry. The answer holds for as long as their accounts are locked."""
    return set(connection.scalars(_POSTED, {"ids": list(ids)}).all())


def post(connection: Connection, entries: Sequence[Entry]) -> int:
    """Returns how many were new."""
    months, teams = {month_of(entry.started) for entry in entries}, {entry.policy.team for entry in entries}
    locked = accounts.lock(connection, {entry.caller for entry in entries}, months, teams)
    by_id = {entry.id: entry for entry in entries}
    for known in posted(connection, by_id):
        del by_id[known]
    if not by_id:
        return 0
    entry_rows: list[Row] = []
    share_rows: list[Row] = []
    paid = _paid_for_tasks(connection, by_id.values())
    for entry in by_id.values():
        due = _due(entry, paid)
        payer = locked.payer(entry.caller, entry.policy.team)
        payer.account.team, payer.account.given_budget = entry.policy.team, entry.policy.given_budget
        charged = _charge(payer, entry, sum(due))
        amounts = due if charged == sum(due) else money.split(charged, due)
        entry_rows.append(_entry_row(entry, charged, waived=min(sum(due) - charged + entry.forgiven, money.LARGEST)))
        share_rows.extend(_share_rows(entry, amounts))
        for attempt, amount in zip(entry.attempts, amounts, strict=True):
            if attempt.task is not None:
                paid[entry.caller, attempt.task] += amount
    connection.execute(tables.entries.insert(), entry_rows)
    if share_rows:
        connection.execute(tables.shares.insert(), share_rows)
    tag_rows = [{"entry": e.id, "name": name, "value": value} for e in by_id.values() for name, value in e.tags.items()]
    if tag_rows:
        connection.execute(tables.tags.insert(), tag_rows)
    connection.execute(_RELEASE, {"ids": list(by_id)})
    accounts.save(connection, locked)
    return len(by_id)


def _paid_for_tasks(connection: Connection, entries: Iterable[Entry]) -> Paid:
    paid: Paid = Counter()
    tasks = list({attempt.task for entry in entries for attempt in entry.attempts if attempt.task is not None})
    for start in range(0, len(tasks), _MOST_PARAMETERS):
        for caller, task, amount in connection.execute(_PAID, {"ids": tasks[start : start + _MOST_PARAMETERS]}):
            paid[caller, task] += amount
    return paid


def _due(entry: Entry, paid: Paid) -> list[int]:
    """Each attempt's cost, less what earlier calls have paid for its task."""
    credit = {attempt.task: paid[entry.caller, attempt.task] for attempt in entry.attempts}
    due = []
    for attempt in entry.attempts:
        already_paid = min(attempt.cost, credit[attempt.task])
        credit[attempt.task] -= already_paid
        due.append(attempt.cost - already_paid)
    return due


def _charge(payer: Payer, entry: Entry, cost: int) -> int:
    """A call that outgrew its reservation pays the rest only from what no other call has reserved."""
    month, reserved = month_of(entry.started), payer.release(entry.id)
    limits = [max(limit.free, reserved) for limit in payer.limits(entry.policy, month)]
    charged = min(cost, payer.room(month), *limits)
    payer.charge(charged, month)
    return charged


def _entry_row(entry: Entry, charged: int, waived: int) -> Row:
    return {
        "id": entry.id,
        "kind": "call",
        "caller": entry.caller,
        "team": entry.policy.team,
        "end_user": entry.user,
        "at": entry.started,
        "day": day_of(entry.started),
        "path": entry.path,
        "model": entry.model,
        "outcome": entry.outcome,
        "amount": -charged,
        "waived": waived,
    }


def _share_rows(entry: Entry, amounts: Sequence[int]) -> Iterator[Row]:
    """Tokens are split as the money is, so that any grouping of these rows adds up to the same totals."""
    for index, (attempt, amount) in enumerate(zip(entry.attempts, amounts, strict=True)):
        weights = [weight for _, _, weight in attempt.shares]
        tokens = attempt.input_tokens - attempt.cached_tokens, attempt.cached_tokens, attempt.output_tokens
        splits = (money.split(total, weights) for total in (*tokens, attempt.quantity, amount))
        for (member, owner, _), computed, cached, output, quantity, earned in zip(attempt.shares, *splits, strict=True):
            yield {
                "entry": entry.id,
                "attempt": index,
                "member": member,
                "backend": attempt.backend,
                "owner": owner,
                "model": attempt.model,
                "outcome": attempt.outcome,
                "input_tokens": computed + cached,
                "cached_tokens": cached,
                "output_tokens": output,
                "estimated": attempt.estimated,
                "amount": earned,
                "task": attempt.task,
                "unit": attempt.unit,
                "quantity": quantity,
                "unpriced": attempt.unpriced,
            }
