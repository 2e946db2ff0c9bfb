"""Queries that change nothing."""

import time

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, and_, or_, select

from llmgate import GatewayError
from llmgate_keys import secret
from llmgate_keys.records import Change, Key
from llmgate_keys.tables import changes, keys

_LATEST = select(changes).order_by(changes.c.number.desc()).limit(1)


class Update(Struct, frozen=True):
    """What a worker lacks."""

    latest: Change | None
    keys: list[Key] = []
    changes: list[Change] = []
    whole: bool = False
    """`keys` replaces all that the worker has."""


def is_active() -> ColumnElement[bool]:
    return and_(keys.c.revoked_at.is_(None), or_(keys.c.expires_at.is_(None), keys.c.expires_at > time.time()))


def is_personal_key_of(name: str) -> ColumnElement[bool]:
    return and_(keys.c.name == name, keys.c.personal)


def latest_change(connection: Connection) -> Change | None:
    row = connection.execute(_LATEST).mappings().first()
    return Change(**row) if row else None


def everything(connection: Connection) -> Update:
    # In this order, so that a change that comes between the two is read again and not missed.
    latest = latest_change(connection)
    return Update(latest, find_keys(connection, is_active()), whole=True)


def since(connection: Connection, seen: Change | None) -> Update:
    if (latest := latest_change(connection)) == seen:
        return Update(seen)
    number = seen.number if seen else 0
    found = find_changes(connection, changes.c.number.between(number, latest.number if latest else 0))[::-1]
    if seen is not None and found[:1] != [seen]:  # The database was restored from a backup, or replaced.
        return everything(connection)
    # With no order, so that the database uses the index on this column.
    changed = connection.execute(select(keys).where(keys.c.last_change > number)).mappings()
    return Update(latest, [Key.of_row(row) for row in changed], found[1:] if seen else found)


def find_keys(connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None) -> list[Key]:
    """The newest first."""
    query = select(keys).where(*conditions).order_by(keys.c.first_change.desc()).limit(limit)
    return [Key.of_row(row) for row in connection.execute(query).mappings()]


def find_changes(connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None) -> list[Change]:
    """The newest first."""
    query = select(changes).where(*conditions).order_by(changes.c.number.desc()).limit(limit)
    return [Change(**row) for row in connection.execute(query).mappings()]


def get_key(connection: Connection, key_id: str, *conditions: ColumnElement[bool]) -> Key:
    found = find_keys(connection, keys.c.id == key_id, *conditions) if secret.is_id(key_id) else []
    if not found:
        # The id is not repeated, since it may be a whole key.
        raise GatewayError(404, "No key has that id. An id is the 16 characters after llmk_.", code="key_not_found")
    return found[0]
