"""Refunds and debits. Each is an entry that an admin makes, with a reason."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal, Self, TypeAlias

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, RowMapping, select

from llmgate import Caller, GatewayError, invalid
from llmgate_ledger import accounts, money
from llmgate_ledger.entries import day_of, moment_of
from llmgate_ledger.formats import Table
from llmgate_ledger.names import LONGEST_NAME, storable
from llmgate_ledger.reports import days_of, paged, total
from llmgate_ledger.tables import accounts as account_rows
from llmgate_ledger.tables import entries, shares, tags, team_months

Kind: TypeAlias = Literal["refund", "debit"]

FIELDS = {
    "refund": ("call", "caller", "team", "amount", "reason", "reference"),
    "debit": ("caller", "team", "amount", "reason", "reference"),
}
_NAMES = ["id", "kind", "caller", "team", "call", "made_by", "reason"]
_FIGURES = ["made", "day", "amount"]
_SHARE = ("attempt", "member", "backend", "owner", "model", "outcome", "unit")
_NO_SHARE = dict.fromkeys(_SHARE, "") | {"attempt": 0}
_NO_WORK = {"input_tokens": 0, "cached_tokens": 0, "output_tokens": 0, "estimated": False}


class Adjustment(Struct, frozen=True):
    """What an admin asks for."""

    kind: Kind
    reason: str
    amount: int | None
    """None is all of the call's charge that has not been refunded."""
    call: str | None
    caller: str | None
    team: str | None
    reference: str | None

    @classmethod
    def parse(cls, kind: Kind, given: Mapping[str, object]) -> Self:
        if (unknown := next((name for name in given if name not in FIELDS[kind]), None)) is not None:
            raise invalid(f"{unknown[:40]!r} is not one of {', '.join(FIELDS[kind])}.", unknown[:40])
        call, caller, team, reason, reference = (
            _text(given, name) for name in ("call", "caller", "team", "reason", "reference")
        )
        if not reason or reason.isspace():
            raise invalid(f"A {kind} needs a `reason`.", "reason")
        if not (call or caller):
            raise invalid(f"A {kind} needs a `caller`{' or a `call`' if kind == 'refund' else ''}.", "caller")
        amount = None if call and given.get("amount") is None else money.parse(given.get("amount"), "amount")
        return cls(kind, reason, amount, call or None, caller, team, reference or None)


def make(
    connection: Connection, asked: Adjustment, admin: str, listed: Sequence[Caller]
) -> tuple[dict[str, Any], bool]:
    """The entry, and whether it is new. `listed` is what the authenticators know by the caller's name."""
    now = time.time()
    row = _like_call(connection, asked) if asked.call else _for_caller(connection, asked, listed, day_of(now))
    caller, team, month = row["caller"], row["team"], row["day"][:7]
    identity = asked.reference or [asked.kind, caller, team, row["day"], asked.call, asked.amount, asked.reason]
    entry_id = f"adj_{hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:24]}"

    locked = accounts.lock(connection, [caller], [month], [team])
    if earlier := _entry(connection, entry_id):
        same = (earlier["kind"], earlier["caller"], earlier["refunded_call"]) == (asked.kind, caller, asked.call)
        if not same or asked.amount not in (None, abs(earlier["amount"])) or asked.team not in (None, earlier["team"]):
            message = f"That `reference` belongs to another {earlier['kind']}, {entry_id}."
            raise GatewayError(409, message, code="reference_used", param="reference")
        return _describe(earlier), False

    payer = locked.payer(caller, team)
    parts = _unrefunded_shares(connection, asked.call) if asked.call else [(_NO_SHARE, 1)]
    if asked.kind == "refund":
        charge = -_refundable(connection, asked, row, sum(left for _, left in parts))
    elif (charge := asked.amount or 0) > payer.room(month):
        message = f"Spending can add up to at most {money.show(money.LARGEST_TOTAL)}."
        raise GatewayError(409, message, code="account_full", param="amount")
    payer.charge(charge, month)
    if not asked.call and asked.team is None:
        payer.account.team = team  # It may never call, and its key may be revoked.
    accounts.save(connection, locked)

    row |= {"id": entry_id, "kind": asked.kind, "at": now, "amount": -charge, "waived": 0}
    row |= {"refunded_call": asked.call, "made_by": admin, "reason": asked.reason}
    connection.execute(entries.insert(), row)
    amounts = money.split(abs(charge), [left for _, left in parts])
    share_rows = [
        share | _NO_WORK | {"entry": entry_id, "amount": amount if charge > 0 else -amount}
        for (share, _), amount in zip(parts, amounts, strict=True)
    ]
    connection.execute(shares.insert(), share_rows)
    if asked.call and (tagged := connection.execute(select(tags).filter_by(entry=asked.call)).mappings().all()):
        connection.execute(tags.insert(), [{**tag, "entry": entry_id} for tag in tagged])
    return _describe(row), True


def listing(connection: Connection, caller: str | None) -> Table:
    query = select(entries).where(entries.c.made_by.is_not(None)).order_by(entries.c.at, entries.c.id)
    if caller is not None:
        query = query.filter_by(caller=storable(caller))
    rows = chain.from_iterable(paged(connection, query))
    described = (_describe(dict(zip(entries.c.keys(), row, strict=True))) for row in rows)
    return Table(_NAMES, _FIGURES, ([fields[name] for name in _NAMES + _FIGURES] for fields in described))


def _like_call(connection: Connection, asked: Adjustment) -> dict[str, Any]:
    """A call's refund has the call's day, team and user, so it undoes the charge wherever that counted."""
    call = _entry(connection, asked.call or "")
    if call is None or call["kind"] != "call":
        raise GatewayError(404, f"The ledger has no call {asked.call!r}.", code="call_not_found", param="call")
    for field, value in (("caller", asked.caller), ("team", asked.team)):
        if value not in (None, call[field]):
            raise invalid(f"That call's `{field}` is {call[field]!r}.", field)
    return call


def _for_caller(connection: Connection, asked: Adjustment, listed: Sequence[Caller], day: str) -> dict[str, Any]:
    teams = {storable(caller.team or "") for caller in listed}
    latest = connection.scalars(select(account_rows.c.team).filter_by(caller=asked.caller))
    teams |= set(filter(None, latest) if teams else latest)  # A person who signs in may have left its keys' team.
    if not teams:  # An entry cannot be taken back, so a misspelt name must not get one.
        message = f"No key and no account is named {asked.caller!r}."
        raise GatewayError(404, message, code="caller_not_found", param="caller")
    if asked.team is None and len(teams) > 1:
        found = " and ".join(map(repr, sorted(teams)))
        raise invalid(
            f"The keys and calls of {asked.caller!r} are in several teams, {found}, so name a `team`.", "team"
        )
    team = next(iter(teams)) if asked.team is None else asked.team
    if team and team not in teams and not connection.scalar(select(team_months.c.team).filter_by(team=team).limit(1)):
        raise invalid(f"{asked.caller!r} is not in the team {team!r}, and that team has made no call.", "team")
    return {"caller": asked.caller, "team": team, "day": day, "path": "", "model": "", "outcome": ""}


def _unrefunded_shares(connection: Connection, call: str) -> list[tuple[dict[str, Any], int]]:
    refunds = connection.scalars(select(entries.c.id).filter_by(refunded_call=call)).all()
    columns = [shares.c[name] for name in _SHARE]
    query = select(*columns, total(shares.c.amount)).where(shares.c.entry.in_([call, *refunds]))
    rows = connection.execute(query.group_by(*columns).order_by(*columns))
    return [(dict(zip(_SHARE, share, strict=True)), left) for *share, left in rows if left > 0]


def _refundable(connection: Connection, asked: Adjustment, row: Mapping[str, Any], left_of_call: int) -> int:
    """No refund takes a month's spending below zero, so refunds with and without a call cannot repay a charge twice."""
    month = row["day"][:7]
    spending = select(total(-entries.c.amount)).filter_by(caller=row["caller"], team=row["team"])
    first, last = days_of(month)
    spending = spending.where(entries.c.kind != "top_up", entries.c.day >= first, entries.c.day <= last)
    most = connection.execute(spending).scalar_one()
    what = f"what {row['caller']!r} has spent in {month}" + (f" with the team {row['team']!r}" if row["team"] else "")
    if asked.call and left_of_call <= most:
        most, what = left_of_call, "that call's charge"
    if not 0 < (amount := asked.amount or most) <= most:
        message = f"{money.show(most)} is left to refund of {what}."
        raise GatewayError(409, message, code="refund_too_large", param="amount")
    return amount


def _entry(connection: Connection, entry_id: str) -> dict[str, Any] | None:
    found: RowMapping | None = connection.execute(select(entries).filter_by(id=entry_id)).mappings().first()
    return None if found is None else dict(found)


def _describe(row: Mapping[str, Any]) -> dict[str, Any]:
    same = {name: row[name] for name in ("id", "kind", "caller", "day", "made_by", "reason")}
    shown = {"made": moment_of(row["at"]), "amount": money.show(abs(row["amount"]))}
    return same | shown | {"team": row["team"] or None, "call": row["refunded_call"]}


def _text(given: Mapping[str, object], field: str) -> str | None:
    if (value := given.get(field)) is None:
        return None
    if not isinstance(value, str) or len(value) > LONGEST_NAME:
        raise invalid(f"`{field}` must be text of at most {LONGEST_NAME} characters.", field)
    return storable(value)
