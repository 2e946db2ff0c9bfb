"""Keeps each caller's prompts apart in a server's cache, so that no caller can time another's."""

import hashlib

from llmgate import Call

_ANONYMOUS = "anonymous"


def salted(call: Call, field: str, owner: object) -> Call:
    """A client's own salt is mixed in, and never sent as it is, or it could name another caller's."""
    operation, given = call.route.operation, call.body.view(field)
    cached = call.route.gated and (operation.has_prompt or operation.pools)
    if given is None and (not cached or owner == _ANONYMOUS):
        return call
    salt = hashlib.sha256(ascii(owner).encode() + bytes(given or b"")).hexdigest()[:32]
    return call.with_backend_fields(**{field: salt})
