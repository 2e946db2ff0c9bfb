"""Signatures of thinking blocks. As with the real API, one server accepts what another signed."""

import base64
import hmac
import secrets

_KEY = secrets.token_bytes(16)
_SALT_LENGTH = 16


def sign(thinking: str, salt: str = "") -> str:
    salt = salt or secrets.token_hex(_SALT_LENGTH // 2)
    return salt + base64.b64encode(hmac.digest(_KEY, (salt + thinking).encode(errors="replace"), "sha256")).decode()


def is_signed(thinking: str, signature: str) -> bool:
    return signature == sign(thinking, signature[:_SALT_LENGTH])
