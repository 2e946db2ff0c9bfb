"""Where a request has its prompt, its token cap and its number of choices."""

import re
from functools import cached_property
from typing import Any

from msgspec import Raw, Struct

from llmgate.protocol import jsontext
from llmgate.protocol.body import Body, JsonBody

_LIST_OF_PROMPTS = re.compile(rb'\[\s*+["\[{]')  # A list of numbers is one prompt, as tokens.
_SYSTEM_ROLES = (Raw(b'"system"'), Raw(b'"developer"'))
_MOST_MESSAGES = 4096


class Operation(Struct, frozen=True, kw_only=True, eq=False, dict=True):
    """The fields of one kind of request. Each dialect has one for each of its routes."""

    preamble: tuple[str, ...] = ()
    """Tools and the system prompt. With the next two, in the order that a chat template puts them."""
    messages: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    max_tokens: tuple[str, ...] = ()
    """The first is the one that every server reads."""
    max_tokens_in: str | None = None
    """The object that holds those fields, if they are not at the top of the body."""
    choices: tuple[str, ...] = ()
    """The first that is set counts."""
    beats: bool = True
    """Whether a client can be sent beats while it waits. It cannot where it may expect audio or plain text."""

    @cached_property
    def has_prompt(self) -> bool:
        """Whether the server may keep its prompt in a cache."""
        return bool(self.messages or self.text)

    def prompt_parts(self, body: Body) -> tuple[list[Any], int]:
        """The bytes of each part of the prompt, and how many of the first are only tools and system prompt."""
        parts: list[Any] = body.views(self.preamble)
        preamble = len(parts)
        for name in self.messages:
            if name not in body:
                continue
            if (messages := body.objects(name)) is None:
                parts.append(body.view(name))
            for message in (messages or ())[:_MOST_MESSAGES]:
                if preamble == len(parts) and message.get("role") in _SYSTEM_ROLES:
                    preamble += 1
                if "cache_control" in message:  # Clients move it to the newest message on every turn.
                    message = {key: value for key, value in message.items() if key != "cache_control"}
                parts.append(b"".join(message.values()) or b"{}")
        return parts + body.views(self.text), preamble

    def count_prompts(self, body: Body) -> int:
        """A completion may have a list of prompts, each with answers of its own."""
        if "prompt" not in self.text or ("messages" in self.messages and "messages" in body):
            return 1
        view = body.view("prompt") if isinstance(body, JsonBody) else None
        return jsontext.length(view) if view is not None and _LIST_OF_PROMPTS.match(view) else 1

    def count_choices(self, body: Body) -> int:
        return int(next(filter(None, map(body.get, self.choices)), 1))

    def read_max_tokens(self, body: Body) -> int | None:
        """Servers differ in which field wins, so the largest counts. Zero or less means no limit to some."""
        limits = [_limit(value) for value in self._stated(body).values()]
        return max(limits) if limits and all(limits) else None

    def capped(self, body: Body, most: int, *, one_field: bool) -> dict[str, Any]:
        """The top-level fields to change. With `one_field`, none is added beside `max_completion_tokens`."""
        names, stated = self.max_tokens, self._stated(body)
        if names and names[0] not in stated and not (one_field and "max_completion_tokens" in stated):
            changes = dict.fromkeys([names[0], *stated], min([most, *filter(None, map(_limit, stated.values()))]))
        else:
            changes = {name: _lowered(value, most) for name, value in stated.items() if not _within(value, most)}
        return {self.max_tokens_in: self._holder(body) | changes} if changes and self.max_tokens_in else changes

    def _stated(self, body: Body) -> dict[str, Any]:
        holder = self._holder(body) if self.max_tokens_in else body
        return {name: value for name in self.max_tokens if (value := holder.get(name)) is not None}

    def _holder(self, body: Body) -> dict[str, Any]:
        found = body.get(self.max_tokens_in or "")
        return found if isinstance(found, dict) else {}


ANY_PROMPT = Operation(
    preamble=("tools", "system", "instructions"),
    messages=("messages", "input", "input_extra"),
    text=("input_prefix", "prompt"),
)
"""For a route that we know nothing about, such as /tokenize."""


def _limit(value: object) -> int:
    """0 if it is none. Some clients send 5.0 or "5", and some servers take those."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19:
        return int(value)
    return int(value) if isinstance(value, int | float) and not isinstance(value, bool) and value >= 1 else 0


def _within(value: object, most: int) -> bool:
    """Only an integer is sure to be obeyed."""
    return type(value) is int and 0 < value <= most


def _lowered(value: object, most: int) -> int:
    return min(_limit(value) or most, most)
