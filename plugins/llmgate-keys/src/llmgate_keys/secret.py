"""The text of a key: a prefix, the key's id, and 256 random bits."""

import hashlib
import re
import secrets

_ID = "[0-9a-f]{16}"
_KEY = f"llmk_({_ID})_[A-Za-z0-9_-]{{43}}"
_OFFERED = re.compile(_KEY.encode())


def new_id() -> str:
    return secrets.token_hex(8)


def new_secret(key_id: str) -> str:
    return f"llmk_{key_id}_{secrets.token_urlsafe(32)}"


def hashed(secret: bytes) -> str:
    """A fast hash is enough, since the secret is too random to guess."""
    return hashlib.sha256(secret).hexdigest()


def id_in(offered: bytes) -> str | None:
    """None if this plugin cannot have issued it."""
    found = _OFFERED.fullmatch(offered)
    return found[1].decode() if found else None


def is_id(text: str) -> bool:
    return re.fullmatch(_ID, text) is not None


def holds_secret(text: str) -> bool:
    return re.search(_KEY, text) is not None
