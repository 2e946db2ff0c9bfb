"""Teams, end users, tags, refunds, debits, media and unpriced work. No row is rewritten."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Text, false, text

revision = "2"
down_revision = "1"

_NAME = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    # The accounts come first, as in the transactions of any worker that is still running.
    op.add_column("ledger_accounts", _empty("team"))
    op.add_column("ledger_accounts", Column("given_budget", BigInteger))
    op.add_column("ledger_reservations", _empty("team"))
    for name in ("team", "end_user"):
        op.add_column("ledger_entries", _empty(name))
    for name in ("refunded_call", "made_by", "reason"):
        op.add_column("ledger_entries", Column(name, _NAME))
    op.add_column("ledger_shares", _empty("unit"))
    op.add_column("ledger_shares", Column("quantity", BigInteger, nullable=False, server_default="0"))
    op.add_column("ledger_shares", Column("unpriced", Boolean, nullable=False, server_default=false()))
    op.create_table("ledger_team_months", _key("team"), _key("month"), Column("spent", BigInteger, nullable=False))
    op.create_table("ledger_tags", _key("entry"), _key("name"), Column("value", _NAME, nullable=False))

    op.create_index("ledger_reservations_by_team", "ledger_reservations", ["team"])
    for name in ("refunded_call", "made_by"):
        is_set = text(f"{name} IS NOT NULL")
        op.create_index(
            f"ledger_entries_by_{name}", "ledger_entries", [name], sqlite_where=is_set, postgresql_where=is_set
        )
    if op.get_bind().dialect.name == "postgresql":
        changes, refusal = ["UPDATE", "DELETE", "TRUNCATE"], "EXECUTE FUNCTION ledger_refuse()"
    else:
        changes, refusal = ["UPDATE", "DELETE"], "BEGIN SELECT RAISE(ABORT, 'the ledger is append-only'); END"
    for change in changes:
        op.execute(f"CREATE TRIGGER ledger_tags_no_{change.lower()} BEFORE {change} ON ledger_tags {refusal}")


def _key(name: str) -> Column[str]:
    return Column(name, _NAME, primary_key=True)


def _empty(name: str) -> Column[str]:
    return Column(name, _NAME, nullable=False, server_default="")
