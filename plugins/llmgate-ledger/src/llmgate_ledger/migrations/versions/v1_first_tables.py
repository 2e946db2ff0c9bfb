"""The first tables."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text, text
from sqlalchemy.types import TypeEngine

revision = "1"
down_revision = None

_NAME = Text().with_variant(Text(collation="C"), "postgresql")
_REFUSAL = "the ledger is append-only"


def upgrade() -> None:
    op.create_table("ledger_settings", _key("name"), *_columns(_NAME, "value"))
    op.create_table(
        "ledger_entries",
        _key("id"),
        *_columns(_NAME, "kind", "caller", "day", "path", "model", "outcome"),
        *_columns(Double(), "at"),
        *_columns(BigInteger(), "amount", "waived"),
    )
    op.create_table(
        "ledger_shares",
        _key("entry"),
        Column("attempt", Integer, primary_key=True),
        _key("member"),
        *_columns(_NAME, "backend", "owner", "model", "outcome"),
        *_columns(BigInteger(), "input_tokens", "cached_tokens", "output_tokens", "amount"),
        *_columns(Boolean(), "estimated"),
        Column("task", _NAME),
    )
    op.create_table("ledger_accounts", _key("caller"), *_columns(BigInteger(), "balance", "spent"))
    op.create_table("ledger_months", _key("caller"), _key("month"), *_columns(BigInteger(), "spent"))
    op.create_table(
        "ledger_reservations",
        _key("id"),
        *_columns(_NAME, "caller", "worker", "month"),
        *_columns(BigInteger(), "amount"),
    )
    op.create_table("ledger_workers", _key("id"), *_columns(BigInteger(), "beats"))
    op.create_table(
        "ledger_top_ups",
        _key("reference"),
        *_columns(_NAME, "caller", "status"),
        *_columns(BigInteger(), "amount"),
        *_columns(Double(), "opened"),
        Column("closed", Double),
        Column("closed_by", _NAME),
    )
    op.create_index("ledger_entries_by_caller", "ledger_entries", ["caller", "day"])
    op.create_index("ledger_entries_by_day", "ledger_entries", ["day"])
    named = text("task IS NOT NULL")
    op.create_index("ledger_shares_by_task", "ledger_shares", ["task"], sqlite_where=named, postgresql_where=named)
    op.create_index("ledger_reservations_by_caller", "ledger_reservations", ["caller"])
    op.create_index("ledger_top_ups_by_status", "ledger_top_ups", ["status", "caller"])
    _make_append_only("ledger_entries", "ledger_shares")


def _make_append_only(*tables: str) -> None:
    if op.get_bind().dialect.name == "postgresql":
        body = f"BEGIN RAISE EXCEPTION '{_REFUSAL}'; END"
        op.execute(f"CREATE OR REPLACE FUNCTION ledger_refuse() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
        changes, refusal = ["UPDATE", "DELETE", "TRUNCATE"], "EXECUTE FUNCTION ledger_refuse()"
    else:
        changes, refusal = ["UPDATE", "DELETE"], f"BEGIN SELECT RAISE(ABORT, '{_REFUSAL}'); END"
    for table in tables:
        for change in changes:
            op.execute(f"CREATE TRIGGER {table}_no_{change.lower()} BEFORE {change} ON {table} {refusal}")


def _key(name: str) -> Column[str]:
    return Column(name, _NAME, primary_key=True)


def _columns(kind: TypeEngine[Any], *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]
