"""Usage reports. The database computes the sums, and results are read a page at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from itertools import chain
from typing import Any, Self

from msgspec import Struct
from sqlalchemy import BigInteger, ColumnElement, Connection, Executable, FromClause, case, cast, func, select
from sqlalchemy import literal_column as sql

from llmgate import invalid
from llmgate_ledger import money
from llmgate_ledger.formats import UNPRICED, Table
from llmgate_ledger.names import storable
from llmgate_ledger.tables import entries, shares, tags

# PostgreSQL does not take two parameters for the same value, so what a report groups by has none.
_NOTHING: ColumnElement[str] = sql("''")
# A call that reached no backend has an entry and no shares.
GROUPS: dict[str, ColumnElement[str]] = {
    "caller": entries.c.caller,
    "team": entries.c.team,
    "user": entries.c.end_user,
    "model": func.coalesce(shares.c.model, entries.c.model),
    "backend": func.coalesce(shares.c.backend, _NOTHING),
    "day": entries.c.day,
    "month": func.substr(entries.c.day, sql("1"), sql("7")),
    "owner": func.coalesce(shares.c.owner, _NOTHING),
    "member": func.coalesce(shares.c.member, _NOTHING),
    "outcome": entries.c.outcome,
    "kind": entries.c.kind,
    "unit": func.coalesce(shares.c.unit, _NOTHING),
    "call": func.coalesce(entries.c.refunded_call, entries.c.id),
}
GROUP_NAMES = f"{', '.join(GROUPS)}, tag:NAME"
FILTERS = ("caller", "team", "user", "model", "backend", "owner")
DEFAULT_GROUPS = "caller,model,backend,day"
_TAG = "tag:"
_MOST_TAGS = 8
_COUNTS = ("input_tokens", "cached_tokens", "output_tokens")
_PAGE = 500


class ReportQuery(Struct, frozen=True):
    by: list[str]
    filters: dict[str, str]
    since: str | None
    until: str | None

    @classmethod
    def parse(cls, given: Mapping[str, str | None], tagged: Sequence[str] = ()) -> Self:
        """Each of `tagged` is a filter, as NAME=VALUE."""
        by = list(dict.fromkeys(storable(name.strip()) for name in (given.get("by") or DEFAULT_GROUPS).split(",")))
        if not all(name in GROUPS or (name.startswith(_TAG) and name != _TAG) for name in by):
            raise invalid(f"`by` must be some of {GROUP_NAMES}, with commas between.", "by")
        filters = {name: storable(value) for name in FILTERS if (value := given.get(name)) is not None}
        for name, equals, value in (pair.partition("=") for pair in tagged):
            if not (name and equals) or _TAG + storable(name) in filters:
                raise invalid("`tag` must be like project=search, and name each tag once.", "tag")
            filters[_TAG + storable(name)] = storable(value)
        if len({*by, *filters} - GROUPS.keys()) > _MOST_TAGS:
            raise invalid(f"A report can use at most {_MOST_TAGS} tags.", "tag" if tagged else "by")
        return cls(by, filters, *_period(given))


def usage(connection: Connection, report: ReportQuery) -> Table:
    columns, source = _with_tags([*report.by, *report.filters])
    groups = [columns[name] for name in report.by]
    counts = [*_COUNTS, "quantity"] if "unit" in report.by else _COUNTS  # Images and seconds do not add up.
    query = (
        select(
            *groups,
            _calls(entries.c.kind == "call"),
            *(total(shares.c[name]) for name in counts),
            total(shares.c.amount),
            _calls(shares.c.unpriced & (shares.c.outcome != "failed")),
            func.min(case((shares.c.unpriced, 1), (~shares.c.unpriced, 0))),
        )
        .select_from(source)
        .where(entries.c.kind != "top_up", *(columns[name] == value for name, value in report.filters.items()))
        .group_by(*groups)
        .order_by(*groups)
    )
    if report.since:
        query = query.where(entries.c.day >= report.since)
    if report.until:
        query = query.where(entries.c.day <= report.until)
    rows = (
        (*cells, UNPRICED if all_unpriced else money.show(cost), unpriced_calls)
        for *cells, cost, unpriced_calls, all_unpriced in chain.from_iterable(paged(connection, query))
    )
    return Table(report.by, ["calls", *counts, "cost", "unpriced_calls"], rows)


def total(column: ColumnElement[int]) -> ColumnElement[int]:
    return cast(func.coalesce(func.sum(column), 0), BigInteger)


def paged(connection: Connection, query: Executable) -> Iterator[Sequence[Any]]:
    with connection.execute(query, execution_options={"yield_per": _PAGE}) as result:
        yield from result.partitions(_PAGE)


def _calls(condition: ColumnElement[bool]) -> ColumnElement[int]:
    return func.count(case((condition, entries.c.id)).distinct())


def _with_tags(names: Sequence[str]) -> tuple[dict[str, ColumnElement[str]], FromClause]:
    """The column for each name, and the tables that have them."""
    columns, source = dict(GROUPS), entries.outerjoin(shares, shares.c.entry == entries.c.id)
    for name in names:
        if name not in columns:
            tag = tags.alias()
            source = source.outerjoin(tag, (tag.c.entry == entries.c.id) & (tag.c.name == name.removeprefix(_TAG)))
            columns[name] = func.coalesce(tag.c.value, _NOTHING)
    return columns, source


def _period(given: Mapping[str, str | None]) -> tuple[str | None, str | None]:
    since, until = _day(given, "since"), _day(given, "until")
    if since and until and since > until:
        raise invalid("`until` must not be before `since`.", "until")
    if not (month := given.get("month")):
        return since, until
    if not re.fullmatch(r"[0-9]{4}-(0[1-9]|1[0-2])", month):
        raise invalid("`month` must be a month, such as 2026-01.", "month")
    if since or until:
        raise invalid("`month` cannot be used with `since` or `until`.", "month")
    return days_of(month)


def days_of(month: str) -> tuple[str, str]:
    """Bounds for its days, which compare as text."""
    return f"{month}-01", f"{month}-31"


def _day(given: Mapping[str, str | None], field: str) -> str | None:
    if not (text := given.get(field)):
        return None
    try:
        return date.fromisoformat(text if re.fullmatch(r"\d{4}-\d\d-\d\d", text) else "").isoformat()
    except ValueError:
        raise invalid(f"`{field}` must be a day, such as 2026-01-31.", field) from None
