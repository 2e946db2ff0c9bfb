"""The tables as the newest migration leaves them. Amounts are billionths, times are Unix's, and days are UTC's."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text, text
from sqlalchemy.types import TypeEngine

# So that both databases sort names alike.
_NAME = Text().with_variant(Text(collation="C"), "postgresql")
_HAS_A_TASK = text("task IS NOT NULL")


def _columns(kind: TypeEngine[Any], *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


metadata = MetaData()

settings = Table("ledger_settings", metadata, Column("name", _NAME, primary_key=True), *_columns(_NAME, "value"))

entries = Table(
    "ledger_entries",
    metadata,
    Column("id", _NAME, primary_key=True),
    *_columns(_NAME, "kind", "caller", "day", "path", "model", "outcome"),
    *_columns(Double(), "at"),
    *_columns(BigInteger(), "amount", "waived"),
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
    Index("ledger_shares_by_task", "task", sqlite_where=_HAS_A_TASK, postgresql_where=_HAS_A_TASK),
)

accounts = Table(
    "ledger_accounts", metadata, Column("caller", _NAME, primary_key=True), *_columns(BigInteger(), "balance", "spent")
)

months = Table(
    "ledger_months",
    metadata,
    Column("caller", _NAME, primary_key=True),
    Column("month", _NAME, primary_key=True),
    *_columns(BigInteger(), "spent"),
)

reservations = Table(
    "ledger_reservations",
    metadata,
    Column("id", _NAME, primary_key=True),
    *_columns(_NAME, "caller", "worker", "month"),
    *_columns(BigInteger(), "amount"),
    Index("ledger_reservations_by_caller", "caller"),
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
