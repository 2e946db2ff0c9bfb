"""Reports over many rows. The database computes the sums, and results are read a page at a time."""

import re
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any, Self

from msgspec import Struct
from sqlalchemy import BigInteger, ColumnElement, Connection, Executable, cast, func, literal_column, select, union_all

from llmgate import invalid
from llmgate_ledger import money
from llmgate_ledger.entries import storable
from llmgate_ledger.formats import Table
from llmgate_ledger.tables import accounts, entries, months, reservations, shares

_NOTHING: ColumnElement[str] = literal_column("''")
# A call that reached no backend has an entry and no shares.
GROUPS: dict[str, ColumnElement[str]] = {
    "caller": entries.c.caller,
    "model": func.coalesce(shares.c.model, entries.c.model),
    "backend": func.coalesce(shares.c.backend, _NOTHING),
    "day": entries.c.day,
    "owner": func.coalesce(shares.c.owner, _NOTHING),
    "member": func.coalesce(shares.c.member, _NOTHING),
    "outcome": entries.c.outcome,
    "call": entries.c.id,
}
FILTERS = ("caller", "model", "backend", "owner")
DEFAULT_GROUPS = "caller,model,backend,day"
_COUNTS = ("input_tokens", "cached_tokens", "output_tokens")
_PAGE = 2000


class ReportQuery(Struct, frozen=True):
    by: list[str]
    filters: dict[str, str]
    since: str | None
    until: str | None

    @classmethod
    def parse(cls, given: Mapping[str, str | None]) -> Self:
        by = list(dict.fromkeys(name.strip() for name in (given.get("by") or DEFAULT_GROUPS).split(",")))
        if not GROUPS.keys() >= set(by):
            raise invalid(f"`by` must be some of {', '.join(GROUPS)}, with commas between.", "by")
        since, until = _day(given, "since"), _day(given, "until")
        if since and until and since > until:
            raise invalid("`until` must not be before `since`.", "until")
        filters = {name: storable(value) for name in FILTERS if (value := given.get(name)) is not None}
        return cls(by, filters, since, until)


def usage(connection: Connection, report: ReportQuery) -> Table:
    groups = [GROUPS[name] for name in report.by]
    query = (
        select(*groups, func.count(entries.c.id.distinct()), *(_sum(shares.c[name]) for name in (*_COUNTS, "amount")))
        .select_from(entries.outerjoin(shares, shares.c.entry == entries.c.id))
        .where(entries.c.kind == "call", *(GROUPS[name] == value for name, value in report.filters.items()))
        .group_by(*groups)
        .order_by(*groups)
    )
    if report.since:
        query = query.where(entries.c.day >= report.since)
    if report.until:
        query = query.where(entries.c.day <= report.until)
    rows = ((*row[:-1], money.show(int(row[-1]))) for row in _paged(connection, query))
    return Table(report.by, ["calls", *_COUNTS, "cost"], rows)


def balances(connection: Connection) -> Table:
    reserved = select(_sum(reservations.c.amount)).where(reservations.c.caller == accounts.c.caller).scalar_subquery()
    waived = select(_sum(entries.c.waived)).where(entries.c.caller == accounts.c.caller).scalar_subquery()
    query = select(accounts, reserved, waived).order_by(accounts.c.caller)
    rows = ((caller, *map(money.show, amounts)) for caller, *amounts in _paged(connection, query))
    return Table(["caller"], ["balance", "spent", "reserved", "waived"], rows)


def discrepancies(connection: Connection) -> Iterator[str]:
    """Each check is one statement, so it holds while workers write."""
    charges = select(entries.c.caller, entries.c.amount).where(entries.c.kind == "call")
    earned = select(entries.c.caller, shares.c.amount).join_from(entries, shares, shares.c.entry == entries.c.id)
    checks = {
        "the balance": (select(entries.c.caller, entries.c.amount), select(accounts.c.caller, -accounts.c.balance)),
        "the total spent": (charges, select(accounts.c.caller, accounts.c.spent)),
        "the sum of the months": (charges, select(months.c.caller, months.c.spent)),
        "the sum of the shares": (charges, earned),
    }
    for what, sides in checks.items():
        both = union_all(*sides).subquery()
        gap = _sum(both.c.amount)
        for caller, amount in connection.execute(select(both.c.caller, gap).group_by(both.c.caller).having(gap != 0)):
            yield f"{caller}: {what} differs from the entries by {money.show(abs(amount))}"


def _sum(column: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.coalesce(func.sum(column), 0), BigInteger)


def _paged(connection: Connection, query: Executable) -> Iterator[Any]:
    with connection.execute(query, execution_options={"yield_per": _PAGE}) as result:
        yield from result


def _day(given: Mapping[str, str | None], field: str) -> str | None:
    if not (text := given.get(field)):
        return None
    try:
        return date.fromisoformat(text if re.fullmatch(r"\d{4}-\d\d-\d\d", text) else "").isoformat()
    except ValueError:
        raise invalid(f"`{field}` must be a day, such as 2026-01-31.", field) from None
