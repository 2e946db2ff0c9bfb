"""The first tables."""

from alembic.operations import Operations
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision = "1"
down_revision = None


def upgrade(op: Operations) -> None:
    op.create_table(
        "keys_keys",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False, index=True),
        Column("team", Text),
        Column("label", Text, nullable=False),
        Column("personal", Boolean, nullable=False),
        Column("rights", Text, nullable=False),
        Column("hash", Text, nullable=False),
        Column("old_hash", Text),
        Column("overlap_until", Double),
        Column("created_at", Double, nullable=False),
        Column("created_by", Text, nullable=False),
        Column("expires_at", Double),
        Column("revoked_at", Double),
        Column("first_change", BigInteger, nullable=False, index=True),
        Column("last_change", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "keys_changes",
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("action", Text, nullable=False),
        Column("key_id", Text, nullable=False, index=True),
        Column("name", Text, nullable=False, index=True),
        Column("actor", Text, nullable=False),
        Column("actor_key_id", Text),
        Column("details", Text, nullable=False),
    )
