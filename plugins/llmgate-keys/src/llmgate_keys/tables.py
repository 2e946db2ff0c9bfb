"""The tables, as the latest migration leaves them."""

from sqlalchemy import BigInteger, Boolean, Column, Double, MetaData, Table, Text

metadata = MetaData()

keys = Table(
    "keys_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("team", Text),
    Column("label", Text, nullable=False),
    Column("personal", Boolean, nullable=False),
    Column("rights", Text, nullable=False),  # JSON.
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

changes = Table(
    "keys_changes",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("action", Text, nullable=False),
    Column("key_id", Text, nullable=False, index=True),
    Column("name", Text, nullable=False, index=True),
    Column("actor", Text, nullable=False),
    Column("actor_key_id", Text),
    Column("details", Text, nullable=False),  # JSON.
)
