"""Values that a client keeps for us and sends back, so that the gateway need not remember them."""

import binascii
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

from llmgate.protocol import encode, loads

PREFIX = "llmgate.1."
_ID_PREFIX = "llmgate1-"
_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")


def pack(value: object) -> str:
    """For `encrypted_content`. It is only encoded, and hides its content from plugins, so it must hold no text."""
    return PREFIX + urlsafe_b64encode(encode(value)).decode()


def is_ours(text: object) -> bool:
    return isinstance(text, str) and text.startswith(PREFIX)


def unpack(text: str) -> Any:
    """Raises `ValueError` if it was damaged."""
    return loads(urlsafe_b64decode(text.removeprefix(PREFIX)))


def safe_id(call_id: str) -> str:
    """Anthropic's API takes few characters in a tool call's id."""
    if _VALID_ID.fullmatch(call_id):
        return call_id
    return _ID_PREFIX + urlsafe_b64encode(call_id.encode()).decode().rstrip("=")


def original_id(call_id: str) -> str:
    """Some models, such as Kimi, call tools well only if earlier ids are in their own form."""
    try:
        ours = call_id.startswith(_ID_PREFIX)
        return urlsafe_b64decode(call_id.removeprefix(_ID_PREFIX) + "==").decode() if ours else call_id
    except (binascii.Error, UnicodeError):
        return call_id
