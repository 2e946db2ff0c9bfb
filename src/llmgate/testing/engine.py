"""The simulated server's insides: slots, a prompt cache that behaves as llama.cpp's does, and loaded models."""

import asyncio
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

Tokens = str
"""One character for each token, so that comparing prefixes is quick."""


def encode(words: Iterable[str]) -> Tokens:
    return "".join([chr(0x10000 + zlib.crc32(word.encode(errors="replace")) % 0x100000) for word in words])


def shared_length(a: Tokens, b: Tokens) -> int:
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a.startswith(b[low:middle], low) else (low, middle - 1)
    return low


@dataclass(eq=False)
class Slot:
    tokens: Tokens = ""


class PromptCache:
    """Each slot keeps its last prompt. One that would lose over half of it first moves to a cache in host memory."""

    def __init__(self, slots: int, host_tokens: int) -> None:
        self._idle = [Slot() for _ in range(slots)]  # The least recently used first.
        self._host: list[Tokens] = []
        self._host_tokens = host_tokens

    def take(self, prompt: Tokens) -> tuple[Slot, int]:
        """A slot for the prompt, and how many of its tokens need no computing."""
        slot = max(self._idle, key=lambda slot: shared_length(slot.tokens, prompt), default=Slot())
        shared = shared_length(slot.tokens, prompt)
        similar = shared > 0.1 * len(prompt)
        if self._idle:
            slot = self._idle.pop(self._idle.index(slot) if similar else 0)
        if not similar or shared < 0.5 * len(slot.tokens):
            self._swap(slot, prompt)
        return slot, min(shared_length(slot.tokens, prompt), max(len(prompt) - 1, 0))

    def give_back(self, slot: Slot) -> None:
        self._idle.append(slot)

    def _swap(self, slot: Slot, prompt: Tokens) -> None:
        old = slot.tokens
        if old and not any(kept.startswith(old) for kept in self._host):
            self._host = [*(kept for kept in self._host if not old.startswith(kept)), old]
        shared = shared_length(old, prompt)
        best, best_share = None, shared / len(old) if old else 0.0
        for kept in self._host:
            if prompt.startswith(kept[: max(len(kept) // 4, shared) + 1]):
                length = shared_length(kept, prompt)
                if length > shared and length / len(kept) > best_share:
                    best, shared, best_share = kept, length, length / len(kept)
        if best is not None:
            self._host.remove(best)
            slot.tokens = best
        while sum(map(len, self._host)) > self._host_tokens:
            del self._host[0]


class Engine:
    def __init__(self, slots: int | None, host_tokens: int, max_models: int | None, load_seconds: float) -> None:
        self.slots = slots
        self.loaded: dict[str, None] = {}
        self.loads = 0
        self.unloaded_while_busy = 0
        self._host_tokens = host_tokens
        self._max_models = max_models
        self._load_seconds = load_seconds
        self._caches: dict[str, PromptCache] = {}
        self._busy: Counter[str] = Counter()
        self._freed = asyncio.Condition()
        self.reading = asyncio.Lock()
        """Prompts are read one at a time, as they are on one GPU."""

    @asynccontextmanager
    async def slot(self, model: str, prompt: Tokens, count: int) -> AsyncIterator[tuple[Slot, int]]:
        """Calls beyond the slots wait their turn, as they do on a real server."""
        key = model if self._max_models else ""
        async with self._freed:
            await self._freed.wait_for(lambda: self.slots is None or self._busy[key] + count <= self.slots)
            self._busy[key] += count
        cache = self._caches.setdefault(key, PromptCache(self.slots or 0, self._host_tokens))
        slot, cached = cache.take(prompt)
        try:
            await self._load(model)
            yield slot, cached
        finally:
            cache.give_back(slot)
            self._busy[key] -= count
            async with self._freed:
                self._freed.notify_all()

    async def _load(self, model: str) -> None:
        if self._max_models is None:
            return
        was_loaded = self.loaded.pop(model, False) is None
        self.loaded[model] = None
        if len(self.loaded) > self._max_models:
            oldest = next(iter(self.loaded))
            self.unloaded_while_busy += self._busy[oldest] > 0
            del self.loaded[oldest]
            self._caches.pop(oldest, None)
        if not was_loaded:
            self.loads += 1
            await asyncio.sleep(self._load_seconds)
