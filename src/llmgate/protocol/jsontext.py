"""Reads and edits JSON objects in place, so that what is not edited keeps its bytes."""

import json
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import UNSET, Raw


class _Key(str):
    """Equal only to itself, so that a repeated key is seen and not overwritten."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


_MEMBERS = msgspec.json.Decoder(dict[_Key, Raw], dec_hook=operator.call)
_OBJECTS = msgspec.json.Decoder(list[dict[str, Raw]])
_VALUES = msgspec.json.Decoder(list[Raw])
_BEFORE_VALUE = re.compile(rb'[\s,{]*+("(?:[^"\\]++|\\.)*+")\s*+:\s*+')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_UP_TO_A_LONE_SURROGATE = re.compile(rb"(?s:[^\\]++|%b|(?!%b)\\.){0,4096}" % (_PAIR, _SURROGATE.pattern))
_NOT_BEFORE_A_VALUE = bytes(set(range(256)) - set(b",[{"))

SMALL = 16 * 1024
LARGE = 1024 * 1024
MOST_DECODED = 8 * LARGE
MOST_MEMBERS = 10_000
_BYTES_FOR_A_VALUE = 32  # Prose has fewer commas than that.

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode


class TooManyMembersError(ValueError):
    pass


def members(raw: bytes) -> Mapping[Any, Raw]:
    """An object's members in order, repeats included, with their values undecoded."""
    if len(raw) <= LARGE:
        return _MEMBERS.decode(raw)
    allowed = iter(range(MOST_MEMBERS))

    def counted(key_type: type[_Key], name: str) -> _Key:
        # Millions of tiny members would cost many times their size.
        if next(allowed, None) is None:
            raise OverflowError
        return key_type(name)

    try:
        return msgspec.json.decode(raw, type=dict[_Key, Raw], dec_hook=counted)
    except OverflowError:
        raise TooManyMembersError from None


def own_members(raw: bytes, written: Iterable[tuple[str, Raw]]) -> Mapping[Any, Raw]:
    """As `members`, for an object that was written from these, without reading through its values."""
    found, view, end = {}, memoryview(raw), 0
    for name, value in written:
        before = _BEFORE_VALUE.match(raw, end)
        assert before is not None
        end = before.end() + len(value)
        found[_Key(name)] = Raw(view[before.end() : end])
    return found


def objects(raw: Raw) -> list[dict[str, Raw]] | None:
    """An array's objects, with their values undecoded. None if it is anything else, or would fill memory."""
    try:
        return _OBJECTS.decode(raw) if len(raw) <= LARGE or few_values(raw) else None
    except ValueError:
        return None


def length(array: memoryview) -> int:
    """How many values an array has. Where decoding them would fill memory, the most that it could have."""
    raw = bytes(array)
    return len(_VALUES.decode(raw)) if len(raw) <= LARGE or few_values(raw) else raw.count(b",") + 1


def splice(raw: bytes, changes: Mapping[str, Any], found: Mapping[Any, Raw] | None = None) -> bytes:
    """Sets top-level members, or removes those given as UNSET. `found` is `members(raw)`, if that is at hand."""
    view = memoryview(raw)
    missing = {name: value for name, value in changes.items() if value is not UNSET}
    parts: list[bytes | memoryview] = []
    end = raw.index(b"{") + 1
    parts.append(view[:end])
    empty = True
    for key, value in (members(raw) if found is None else found).items():
        before = _BEFORE_VALUE.match(raw, end)
        assert before is not None
        start, end, name = end, before.end() + len(value), str(key)
        if changes.get(name) is UNSET:
            continue
        if empty and raw.find(b",", start, before.start(1)) >= 0:
            start = before.start(1)  # The comma belonged to a member that went.
        empty = False
        if name in changes:
            parts += (view[start : before.end()], encode(changes[name]))
            missing.pop(name, None)
        else:
            parts.append(view[start:end])
    if missing:
        parts += (b"" if empty else b",", encode(missing)[1:-1])
    parts.append(view[end:])
    return b"".join(parts)


def replace_at(raw: bytes, path: tuple[str, ...], value: Any) -> bytes:
    """Sets the member at `path`, if there is one. What is not a JSON object comes back as it was."""
    try:
        found = members(raw)
    except (ValueError, RecursionError):
        return raw
    for key, old in found.items():
        if str(key) == path[0]:
            new = Raw(replace_at(bytes(old), path[1:], value)) if path[1:] else value
            return splice(raw, {path[0]: new}, found)
    return raw


def replace_lone_surrogates(raw: bytes) -> bytes:
    """Puts U+FFFD for each half of a surrogate pair, as left by a client that cut a string in UTF-16."""
    repaired, position = bytearray(raw), 0
    while position < len(raw):
        # In steps, so that a thread that runs this lets the event loop in between.
        skipped = _UP_TO_A_LONE_SURROGATE.match(raw, position)
        assert skipped is not None
        if skipped.end() > position:
            position = skipped.end()
        elif _SURROGATE.match(raw, position):
            repaired[position : position + 6] = rb"\ufffd"
            position += 6
        else:
            break  # A last backslash.
    return bytes(repaired)


def loads(raw: bytes) -> Any:
    """Decodes what servers really emit: NaN, lone surrogates and broken UTF-8 too. Raises ValueError."""
    try:
        try:
            return msgspec.json.decode(raw)
        except ValueError:
            return json.loads(replace_lone_surrogates(raw).decode("utf-8-sig", "replace"))
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def few_values(raw: bytes | Raw) -> bool:
    """Whether a large text can be decoded without filling memory."""
    return len(raw) <= MOST_DECODED and not dense(raw)


def dense(raw: bytes | Raw) -> bool:
    """Whether it may have so many values that they would take many times its size, once decoded."""
    view, count = memoryview(raw), 0
    for start in range(0, len(view) if len(view) > LARGE else 0, LARGE):
        count += len(bytes(view[start : start + LARGE]).translate(None, _NOT_BEFORE_A_VALUE))
        if count > max(LARGE // 2, len(view) // _BYTES_FOR_A_VALUE):
            return True
    return False
