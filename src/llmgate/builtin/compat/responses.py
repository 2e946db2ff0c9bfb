"""Corrects a server's Responses answers: missing fields, ids that repeat, and the status of one that was cut."""

import secrets
import time

from llmgate.protocol import Json

_IN_A_PART = ("response.content_part.", "response.output_text.", "response.refusal.", "response.reasoning_text.")


class ResponsesRepair:
    """Each method changes what it is given, and says whether it did."""

    def __init__(self, model: str, lengthens_ids: bool = False, cap: int | None = None) -> None:
        self._cap = cap
        self._id_suffix = f"_{secrets.token_hex(12)}" if lengthens_ids else ""
        self._required = {"object": "response", "created_at": int(time.time()), "model": model, "output": []}
        self._number = -1
        self._items: dict[str, int] = {}
        self._parts: dict[str, int] = {}

    def repair_answer(self, response: Json) -> bool:
        filled = _fill(response, self._required)
        return filled | self._lengthen(response, *(response["output"] or ())) | self._mark_if_cut(response)

    def repair_event(self, event: Json) -> bool:
        kind, item = str(event.get("type")), event.get("item")
        given = event.get("sequence_number")
        self._number = given if isinstance(given, int) else self._number + 1
        wanted: Json = {"sequence_number": self._number}
        changed = isinstance(event.get("response"), dict) and self.repair_answer(event["response"])
        if changed and kind == "response.completed" and event["response"].get("status") == "incomplete":
            event["type"] = "response.incomplete"
        if isinstance(item, dict):
            # llama.cpp may name a function call only by its call_id.
            name = str(item.get("id") or item.get("call_id"))
            wanted["output_index"] = self._items.setdefault(name, len(self._items))
        elif "item_id" in event:
            name = str(event["item_id"])
            wanted["output_index"] = self._items.get(name, max(len(self._items) - 1, 0))
            if kind == "response.content_part.added":
                self._parts[name] = self._parts.get(name, -1) + 1
            if kind.startswith(_IN_A_PART):
                wanted["content_index"] = self._parts.get(name, 0)
            if kind.startswith("response.output_text."):
                wanted["logprobs"] = []
        return _fill(event, wanted) | self._lengthen(event, item) | changed

    def _mark_if_cut(self, response: Json) -> bool:
        made = usage.get("output_tokens") if isinstance(usage := response.get("usage"), dict) else None
        if not (self._cap and isinstance(made, int) and made >= self._cap and response.get("status") == "completed"):
            return False
        response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        for last in (response["output"] or ())[-1:]:
            last["status"] = "incomplete"
        return True

    def _lengthen(self, *holders: object) -> bool:
        """Two stored responses with one id would get each other's history."""
        for holder in holders if self._id_suffix else ():
            for name in ("id", "item_id"):
                if isinstance(holder, dict) and isinstance(holder.get(name), str):
                    holder[name] += self._id_suffix
        return bool(self._id_suffix)


def _fill(target: Json, wanted: Json) -> bool:
    missing = {name: value for name, value in wanted.items() if name not in target}
    target |= missing
    return bool(missing)
