"""A Messages request as a row of blocks, and a prompt cache that keeps only what is marked."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from cachetools import LRUCache

from llmgate.protocol import Json
from llmgate.testing.prompts import words

_LOOK_BACK = 20
"""How many blocks, from a mark backwards, are tried for a hit."""


class Block(NamedTuple):
    words: list[str]
    identity: str
    marked: bool


def blocks_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) and content else content or []


def with_inner(block: Json) -> list[Json]:
    return [block, *blocks_of(block.get("content"))] if block.get("type") == "tool_result" else [block]


def prompt_blocks(request: Json) -> Iterator[Block]:
    """A deferred tool is in the prompt only where a result refers to it."""
    tools = {tool.get("name"): tool for tool in request.get("tools") or ()}
    placed = [("tools", tool) for tool in tools.values() if not tool.get("defer_loading")]
    placed += [("system", block) for block in blocks_of(request.get("system"))]
    placed += [(message["role"], block) for message in request["messages"] for block in blocks_of(message["content"])]
    previous = ""
    for role, block in placed:
        parts = with_inner(block)
        found = [tools[part["tool_name"]] for part in parts if part.get("type") == "tool_reference"]
        plain = [
            {key: value for key, value in part.items() if key not in ("cache_control", "content")} for part in parts
        ]
        said = [*([role] if role != previous else []), *words(block), *words(found)]
        yield Block(said, json.dumps([role, plain, found]), any(part.get("cache_control") for part in parts))
        previous = role


class MarkedCache:
    """Unlike the real one, it has no shortest prefix and no expiry."""

    def __init__(self) -> None:
        self._prefixes = LRUCache[int, bool](100_000)

    def use(self, request: Json) -> tuple[int, int]:
        """How many tokens are read from the cache, and how many are written to it."""
        blocks, ends = list(prompt_blocks(request)), [(hash(request["model"]), 0)]
        for block in blocks:
            ends.append((hash((ends[-1][0], block.identity)), ends[-1][1] + len(block.words)))
        marks = [number for number, block in enumerate(blocks, 1) if block.marked]
        marks += [len(blocks)] if request.get("cache_control") else []
        tried = [end for mark in marks for end in ends[max(mark - _LOOK_BACK, 0) + 1 : mark + 1]]
        read = max((length for prefix, length in tried if self._prefixes.get(prefix)), default=0)
        self._prefixes.update({ends[mark][0]: True for mark in marks})
        return read, ends[marks[-1]][1] - read if marks else 0
