"""Changes to keys. Each needs a connection from `Database.writing`, and is logged in the same transaction."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, func, select

from llmgate import GatewayError, printable
from llmgate_keys import reading, secret
from llmgate_keys.records import Actor, Change, Grant, Key, shown_time
from llmgate_keys.tables import changes, keys

_PERSONAL_KEYS_A_DAY = 100


def create(connection: Connection, actor: Actor, grant: Grant) -> tuple[Key, str]:
    """Returns the key, and its secret."""
    key_id = secret.new_id()
    text = secret.new_secret(key_id)
    details = {"team": grant.team, "personal": grant.personal, "role": grant.rights.role}
    details |= msgspec.to_builtins(grant.rights) | {"expires_at": shown_time(grant.expires_at)}
    change = _log(connection, actor, "create", key_id, grant.name, details)
    key = Key(
        **asdict(grant),
        id=key_id,
        hash=secret.hashed(text.encode()),
        created_at=change.at,
        created_by=change.actor,
        first_change=change.number,
        last_change=change.number,
    )
    connection.execute(keys.insert(), key.row())
    return key, text


def create_personal(connection: Connection, actor: Actor, grant: Grant, most: int) -> tuple[Key, str]:
    count = select(func.count()).where(reading.is_personal_key_of(grant.name))
    if connection.execute(count.where(reading.is_active())).scalar_one() >= most:
        raise GatewayError(409, f"You have {most} keys (personal_keys). Revoke one first.", code="too_many_keys")
    # Revoked keys are kept, so a script that makes and revokes them could fill the database.
    today = count.where(keys.c.created_at > time.time() - 86400)
    if connection.execute(today).scalar_one() >= (most_a_day := max(most, _PERSONAL_KEYS_A_DAY)):
        raise GatewayError(409, f"You have made {most_a_day} keys in 24 hours. Try later.", code="too_many_keys")
    return create(connection, actor, grant)


def rotate(connection: Connection, actor: Actor, key_id: str, overlap: float) -> tuple[Key, str]:
    key, text = reading.get_key(connection, key_id), secret.new_secret(key_id)
    if (status := key.status(time.time())) != "active":
        raise GatewayError(409, f"That key is {status}, so it cannot be rotated.", code="key_not_active")
    old_hash, until = (key.hash, time.time() + overlap) if overlap else (None, None)
    key = replace(key, hash=secret.hashed(text.encode()), old_hash=old_hash, overlap_until=until)
    return _save(connection, actor, "rotate", key, {"overlap_until": shown_time(until)}), text


def expire(connection: Connection, actor: Actor, key_id: str, moment: float | None) -> Key:
    if (key := reading.get_key(connection, key_id)).revoked_at is not None:
        raise GatewayError(409, "That key is revoked, which cannot be undone.", code="key_not_active")
    return _save(connection, actor, "expire", replace(key, expires_at=moment), {"expires_at": shown_time(moment)})


def revoke(connection: Connection, actor: Actor, key: Key) -> Key:
    if key.revoked_at is not None:
        return key
    return _save(connection, actor, "revoke", replace(key, revoked_at=time.time()), {})


def revoke_all(connection: Connection, actor: Actor, name: str) -> list[Key]:
    """Expired keys too, since those can be given a later expiry."""
    if not (found := reading.find_keys(connection, keys.c.name == name)):
        raise GatewayError(404, "No key has that name.", code="key_not_found")
    return [revoke(connection, actor, key) for key in found if key.revoked_at is None]


def _save(connection: Connection, actor: Actor, action: str, key: Key, details: Mapping[str, Any]) -> Key:
    key = replace(key, last_change=_log(connection, actor, action, key.id, key.name, details).number)
    connection.execute(keys.update().where(keys.c.id == key.id).values(key.row()))
    return key


def _log(
    connection: Connection, actor: Actor, action: str, key_id: str, name: str, details: Mapping[str, Any]
) -> Change:
    # Numbered under the write lock. With a sequence, 8 could commit after a worker had read 9, and be missed.
    latest = reading.latest_change(connection)
    change = Change(
        number=latest.number + 1 if latest else 1,
        at=time.time(),
        action=action,
        key_id=key_id,
        name=name,
        actor=printable(actor.name),
        actor_key_id=actor.key_id and printable(actor.key_id),
        details=msgspec.json.encode(details).decode(),
    )
    connection.execute(changes.insert(), asdict(change))
    return change
