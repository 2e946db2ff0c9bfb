"""Keeps what a backend wants back with a tool call, where the client's dialect has no place for it."""

import json

from llmgate import Call, LocalMemos
from llmgate.builtin.translate.answers.writer import Writer
from llmgate.builtin.translate.hub import SIGNED, Hub
from llmgate.protocol import RESPONSES, encode, loads

_SECONDS = 3600
_MOST_BYTES = 64 * 1024 * 1024
_EXTRA = "extra_content"  # Gemini's signature.


class CallMemos:
    """They may hold reasoning, so they never leave this worker."""

    def __init__(self) -> None:
        self._memos = LocalMemos(most_bytes=_MOST_BYTES)

    async def save(self, call: Call, writer: Writer) -> None:
        carried = call.route.dialect is RESPONSES or call.get("store") is False  # Responses has `encrypted_content`.
        signed = [] if carried else [block.signed for block in writer.blocks if block.signed]
        for number, block in enumerate(writer.calls):
            memo = {SIGNED: signed if number == 0 else None, _EXTRA: block.extra}
            if any(memo.values()):
                await self._memos.put(_key(call, block.id), encode(memo), _SECONDS)

    async def restore(self, call: Call, hub: Hub) -> None:
        for message in hub.fields["messages"]:
            for tool_call in message.get("tool_calls") or ():
                memo = loads(await self._memos.get(_key(call, tool_call["id"])) or b"{}")
                for name, holder in ((SIGNED, message), (_EXTRA, tool_call)):
                    if memo.get(name):
                        holder.setdefault(name, memo[name])


def _key(call: Call, call_id: str) -> str:
    return json.dumps([call.caller.name, call.model, call_id])
