"""Takes out of a call that is not translated what another backend put in its history, or what would spoil a cache."""

import re
from collections.abc import Iterator
from contextlib import suppress

from llmgate import Backend, Call
from llmgate.builtin.translate import opaque
from llmgate.builtin.translate.requests.from_responses import summary_text
from llmgate.builtin.translate.requests.to_blocks import BAD_SIGNATURE, THINKING_TYPES, lacks_signed_thinking
from llmgate.builtin.translate.terms import Terms
from llmgate.protocol import ANTHROPIC, BILLING_BLOCK, RESPONSES, Json

_NO_SIGNATURE = re.compile(r"([0-9a-f]{32})?")  # vLLM makes one up.


def suited(call: Call, backend: Backend, terms: Terms) -> Call:
    with suppress(TypeError, AttributeError, LookupError, ValueError):  # The backend can say what is malformed.
        if call.route.dialect is RESPONSES and opaque.PREFIX.encode() in call.body.raw:
            items = call.get("input")
            return call.with_fields(input=list(_without_our_items(items, terms))) if isinstance(items, list) else call
        if call.route.dialect is ANTHROPIC and not backend.server_kind.hosted:
            return _without_billing(call, terms)
        if call.route.dialect is ANTHROPIC and backend.server_kind.signs_thinking:
            return _without_foreign_blocks(call, terms)
    return call


def _without_our_items(items: list[Json], terms: Terms) -> Iterator[Json]:
    for item in items:
        if not opaque.is_ours(item.get("encrypted_content")):
            yield item
        elif item["type"] == "reasoning":
            terms.leave_out("input.reasoning")
        else:
            yield {"type": "message", "role": "user", "content": summary_text(item)}


def _without_billing(call: Call, terms: Terms) -> Call:
    blocks = call.get("system") if BILLING_BLOCK.encode() in bytes(call.body.view("system") or b"") else []
    others = [
        block for block in blocks if not (block["text"].startswith(BILLING_BLOCK) and "\n" not in block["text"].strip())
    ]
    if len(others) == len(blocks):
        return call
    terms.leave_out("system.billing")
    return call.with_fields(system=others) if others else call.without("system")


def _without_foreign_blocks(call: Call, terms: Terms) -> Call:
    """Anthropic refuses thinking that it did not sign, and the blank text that other models write around theirs."""
    messages, changed = call.get("messages"), False
    for message in messages:
        if message["role"] == "assistant" and isinstance(blocks := message["content"], list):
            message["content"] = [block for block in blocks if _is_usable(block, terms)]
            changed |= len(message["content"]) < len(blocks)
    if not changed:
        return call
    call = call.with_fields(messages=(messages := [message for message in messages if message["content"] != []]))
    if (call.get("thinking") or {}).get("type") == "enabled" and lacks_signed_thinking(messages):
        terms.leave_out("thinking")
        return call.without("thinking", "context_management")  # The latter may need thinking to be on.
    return call


def _is_usable(block: Json, terms: Terms) -> bool:
    if block["type"] not in THINKING_TYPES:
        return block["type"] != "text" or bool(block["text"].strip())
    if _NO_SIGNATURE.fullmatch(block.get("signature") or block.get("data") or ""):
        terms.leave_out("messages.thinking")
        return False
    return terms.keeps("messages.thinking", BAD_SIGNATURE, remembered=False)
