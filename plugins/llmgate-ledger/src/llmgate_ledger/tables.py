"""The tables as the newest migration leaves them. Amounts are billionths, times are Unix's, and days are UTC's."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text, false, text
from sqlalchemy.types import TypeEngine

# So that both databases sort names alike.
_NAME = Text().with_variant(Text(collation="C"), "postgresql")


def _columns(kind: TypeEngine[Any], *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _empty(*names: str) -> list[Column[str]]:
    return [Column(name, _NAME, nullable=False, server_default="") for name in names]


def _index_where_set(name: str, column: str) -> Index:
    is_set = text(f"{column} IS NOT NULL")
    return Index(name, column, sqlite_where=is_set, postgresql_where=is_set)


metadata = MetaData()

settings = Table("ledger_settings", metadata, Column("name", _NAME, primary_key=True), *_columns(_NAME, "value"))

entries = Table(
    "ledger_entries",
    metadata,
    Column("id", _NAME, primary_key=True),
    *_columns(_NAME, "kind", "caller", "day", "path", "model", "outcome"),
    *_columns(Double(), "at"),
    *_columns(BigInteger(), "amount", "waived"),
    *_empty("team", "end_user"),
    Column("refunded_call", _NAME),
    Column("made_by", _NAME),
    Column("reason", _NAME),
    _index_where_set("ledger_entries_by_refunded_call", "refunded_call"),
    _index_where_set("ledger_entries_by_made_by", "made_by"),
    Index("ledger_entries_by_caller", "caller", "day"),
    Index("ledger_entries_by_day", "day"),
)

shares = Table(
    "ledger_shares",
    metadata,
    Column("entry", _NAME, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("member", _NAME, primary_key=True),
    *_columns(_NAME, "backend", "owner", "model", "outcome"),
    *_columns(BigInteger(), "input_tokens", "cached_tokens", "output_tokens", "amount"),
    *_columns(Boolean(), "estimated"),
    Column("task", _NAME),
    *_empty("unit"),
    Column("quantity", BigInteger, nullable=False, server_default="0"),
    Column("unpriced", Boolean, nullable=False, server_default=false()),
    _index_where_set("ledger_shares_by_task", "task"),
)

tags = Table(
    "ledger_tags",
    metadata,
    Column("entry", _NAME, primary_key=True),
    Column("name", _NAME, primary_key=True),
    *_columns(_NAME, "value"),
)

accounts = Table(
    "ledger_accounts",
    metadata,
    Column("caller", _NAME, primary_key=True),
    *_columns(BigInteger(), "balance", "spent"),
    *_empty("team"),
    Column("given_budget", BigInteger),
)

months = Table(
    "ledger_months",
    metadata,
    Column("caller", _NAME, primary_key=True),
    Column("month", _NAME, primary_key=True),
    *_columns(BigInteger(), "spent"),
)

team_months = Table(
    "ledger_team_months",
    metadata,
    Column("team", _NAME, primary_key=True),
    Column("month", _NAME, primary_key=True),
    *_columns(BigInteger(), "spent"),
)

reservations = Table(
    "ledger_reservations",
    metadata,
    Column("id", _NAME, primary_key=True),
    *_columns(_NAME, "caller", "worker", "month"),
    *_columns(BigInteger(), "amount"),
    *_empty("team"),
    Index("ledger_reservations_by_caller", "caller"),
    Index("ledger_reservations_by_team", "team"),
)

workers = Table("ledger_workers", metadata, Column("id", _NAME, primary_key=True), *_columns(BigInteger(), "beats"))

top_ups = Table(
    "ledger_top_ups",
    metadata,
    Column("reference", _NAME, primary_key=True),
    *_columns(_NAME, "caller", "status"),
    *_columns(BigInteger(), "amount"),
    *_columns(Double(), "opened"),
    Column("closed", Double),
    Column("closed_by", _NAME),
    Index("ledger_top_ups_by_status", "status", "caller"),
)
