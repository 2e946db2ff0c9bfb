"""Measures how deep a JSON body nests.

Scanning its brackets would do for every size, but costs a 400 KB request 60% more CPU. So the text of its
messages is left out first (13% without that), and the rest is decoded (31% without that). See docs/benchmarks.md.
"""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

from llmgate.protocol.jsontext import LARGE, SMALL, few_values

_QUOTE = ord('"')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEP = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)


def outline(values: Iterable[Raw], objects: Callable[[Raw], Sequence[Mapping[str, Raw]] | None]) -> bytes:
    """JSON as deep as an object with these values, without most of their text."""
    parts: list[Any] = []
    for value in values:
        if len(value) > SMALL and (messages := objects(value)):
            inner = [item for message in messages for item in message.values() if memoryview(item)[0] != _QUOTE]
            parts.append(b"[[%b]]" % b",".join(inner))
        elif memoryview(value)[0] != _QUOTE:
            parts.append(value)
    return b"[%b]" % b",".join(parts)


def deeper_than(raw: bytes, limit: int) -> bool:
    """Whether valid JSON nests deeper than `limit`, by the cheapest test that is sure for its size."""
    if len(raw) <= SMALL:
        return len(raw) - len(raw.replace(b"[", b"").replace(b"{", b"")) > limit and _scan_deeper_than(raw, limit)
    if len(raw) <= LARGE or few_values(raw):  # Decoding is quickest, though it sees only a repeated key's last value.
        try:
            level = [msgspec.json.decode(raw)]
        except ValueError:
            return _scan_deeper_than(raw, limit)  # A number that no float holds.
        for _ in range(limit):
            if not (level := gc.get_referents(*level)):  # The children of every list and dict, in C.
                return False
        return any(isinstance(value, list | dict) for value in level)
    return _scan_deeper_than(raw, limit)


def _scan_deeper_than(raw: bytes, limit: int) -> bool:
    """Works in pieces: memory stays small, and a thread that runs it lets the event loop in between."""
    depth, in_string, carried = 0, False, b""
    for start in range(0, len(raw), LARGE // 4):
        piece = carried + raw[start : start + LARGE // 4]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        brackets = b"".join(runs[in_string::2])
        in_string ^= len(runs) % 2 == 0
        depths = list(accumulate(map(_STEP.__getitem__, brackets), initial=depth))
        if max(depths) > limit:
            return True
        depth = depths[-1]
    return False
