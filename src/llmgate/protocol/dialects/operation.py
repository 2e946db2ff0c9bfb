"""Where a request has its prompt, its token cap and its number of choices."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from llmgate.protocol import jsontext
from llmgate.protocol.body import Body, JsonBody

_LIST_OF_PROMPTS = re.compile(rb'\[\s*+["\[{]')  # A list of numbers is one prompt, as tokens.
_SYSTEM_ROLES = (Raw(b'"system"'), Raw(b'"developer"'))
MOST_MESSAGES = 4096
_MIN_TOKENS = ("min_tokens", "min_new_tokens")

CAPS = ("max_tokens", "max_completion_tokens", "n_predict")
CHOICES = ("n_cmpl", "n")
"""llama.cpp reads every one of these spellings on nearly every route, whichever API the route is from."""


class Operation(Struct, frozen=True, kw_only=True, eq=False, dict=True):
    """The fields of one kind of request. Each dialect has one for each of its routes."""

    preamble: tuple[str, ...] = ()
    """Tools and the system prompt. With the next two, in the order that a chat template puts them."""
    messages: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    prompt_lists: tuple[str, ...] = ()
    """Those that may hold several prompts, each with answers of its own."""
    max_tokens: tuple[str, ...] = ()
    """The first is the one that every server reads."""
    newer_cap: str | None = None
    """The one that some hosted models take in its place, and refuse beside it."""
    choices: tuple[str, ...] = ()
    """The first that is set counts."""
    nested_in: str | None = None
    """The object that holds the caps and the choices, if it is not the body. SGLang takes one for each prompt."""
    pools: bool = False
    """Whether a language model reads it and writes no tokens, as for an embedding."""
    answers_json: bool = True
    """Whether a plain answer that is not JSON is the server's failure."""
    beats: bool = True
    """Whether a client can be sent beats while it waits. It cannot where it may expect audio or plain text."""

    @cached_property
    def counted(self) -> tuple[str, ...]:
        """The top-level fields that decide how many answers a request gets."""
        return (self.nested_in, *self.prompt_lists) if self.nested_in else (*self.choices, *self.prompt_lists)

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
            for message in (messages or ())[:MOST_MESSAGES]:
                if preamble == len(parts) and message.get("role") in _SYSTEM_ROLES:
                    preamble += 1
                if "cache_control" in message:  # Clients move it to the newest message on every turn.
                    message = {key: value for key, value in message.items() if key != "cache_control"}
                parts.append(b"".join(message.values()) or b"{}")
        return parts + body.views(self.text), preamble

    def count_prompts(self, body: Body) -> int:
        if not isinstance(body, JsonBody) or ("messages" in self.messages and "messages" in body):
            return 1
        lists = (view for view in body.views(self.prompt_lists) if _LIST_OF_PROMPTS.match(view))
        return max(map(jsontext.length, lists), default=1)

    def stated_choices(self, body: Body) -> list[tuple[str, Any]]:
        """Each field that sets the number of choices, with its value, unchecked."""
        holders = self._holders(body) if self.nested_in else [body]
        return [(name, value) for held in holders for name in self.choices if (value := held.get(name)) is not None]

    def count_choices(self, body: Body) -> int:
        return max((int(value) for _, value in self.stated_choices(body)), default=1) or 1

    def read_max_tokens(self, body: Body) -> int | None:
        """Servers differ in which field wins, so the largest counts. Zero or less means no limit to some."""
        if self.nested_in is None and not body.spellings(self.max_tokens):
            return None
        limits = [_limit(value) for held in self._holders(body) for value in self._caps(held).values() or [None]]
        return max(limits) if all(limits) else None

    def capped(self, body: Body, most: int, *, one_field: bool) -> dict[str, Any]:
        """The top-level fields to change. With `one_field`, none is added beside `newer_cap`."""
        if not self.max_tokens:
            return {}
        holders = self._holders(body)
        changes = [self._capped(held, most, one_field) for held in holders]
        if self.nested_in is None or not any(changes):
            return changes[0]
        changed = [{**held, **change} for held, change in zip(holders, changes, strict=True)]
        return {self.nested_in: changed if isinstance(body.get(self.nested_in), list) else changed[0]}

    def _capped(self, held: Mapping[str, Any], most: int, one_field: bool) -> dict[str, Any]:
        usual, stated = self.max_tokens[0], self._caps(held)
        if usual not in stated and not (one_field and self.newer_cap in stated):
            changes = dict.fromkeys([usual, *stated], min([most, *filter(None, map(_limit, stated.values()))]))
        else:
            changes = {name: _lowered(value, most) for name, value in stated.items() if not _within(value, most)}
        lowest = min(changes.values(), default=most)  # A server refuses a minimum above the cap.
        return changes | {name: lowest for name in _MIN_TOKENS if changes and _limit(held.get(name)) > lowest}

    def _caps(self, held: Mapping[str, Any]) -> dict[str, Any]:
        """On Ollama, a null in another letter case undoes the cap before it."""
        caps = {name: value for name, value in held.items() if name.casefold() in self.max_tokens}
        return {name: value for name, value in caps.items() if value is not None or name not in self.max_tokens}

    def _holders(self, body: Body) -> list[Mapping[str, Any]]:
        if self.nested_in is None:
            return [{name: body.get(name) for name in body.spellings((*self.max_tokens, *_MIN_TOKENS))}]
        found = body.get(self.nested_in)
        listed = found if found and isinstance(found, list) else [found]
        return [held if isinstance(held, dict) else {} for held in listed]


ANY_PROMPT = Operation(
    preamble=("tools", "system", "instructions"),
    messages=("messages", "input", "input_extra"),
    text=("input_prefix", "prompt"),
    answers_json=False,
)
"""For a route that takes no slot, such as /tokenize."""
ANY_WORK = replace(ANY_PROMPT, prompt_lists=("prompt",), max_tokens=CAPS, choices=CHOICES)
"""For a route that may generate, in a way that no dialect describes."""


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
