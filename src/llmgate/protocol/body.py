"""A request's body: the client's bytes, decoded only as far as someone asks."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Self

import msgspec
from msgspec import UNSET, Raw

from llmgate.errors import GatewayError, invalid
from llmgate.protocol import estimate, jsontext, nesting

# A backend must read these just as we did, or a call could slip past the gate.
GUARDED = frozenset(
    {"model", "stream", "n", "n_cmpl", "previous_response_id", "conversation"}
    | {"options", "sampling_params", "stream_options"}
)


class Body:
    """A body with no fields, and the base of those that have some."""

    __slots__ = ("content_type", "raw")

    def __init__(self, raw: bytes = b"", content_type: bytes = b"") -> None:
        self.raw = raw
        self.content_type = content_type

    def __contains__(self, name: str) -> bool:
        return False

    def get(self, name: str, default: Any = None) -> Any:
        """One field, decoded afresh."""
        return default

    def view(self, name: str) -> memoryview | None:
        """One field's own bytes, with no copy."""
        return None

    def views(self, names: Iterable[str]) -> list[memoryview]:
        """The same, for those of these fields that it has."""
        return [view for name in names if (view := self.view(name)) is not None]

    def objects(self, name: str) -> Sequence[Mapping[str, Raw]] | None:
        """A field that is a list of objects, as `messages` is, with each value's own bytes. Otherwise None."""
        return None

    def spellings(self, names: Sequence[str]) -> list[str]:
        """Its fields that have one of these names in any letter case, which is how Ollama reads them."""
        return [name for name in names if name in self]

    def names(self) -> list[str]:
        """The names of its fields."""
        return []

    def tokens(self) -> int:
        """A guess at its size as a prompt."""
        return estimate.tokens(len(self.raw))

    def edited(self, changes: Mapping[str, Any]) -> "Body":
        """A body with these fields set, or removed where the value is UNSET. Every other byte stays."""
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.raw)} bytes>"


class JsonBody(Body):
    __slots__ = ("_fields", "_media_excess", "_members", "_objects")

    def __init__(self, raw: bytes, media_excess: int | None = None) -> None:
        self.raw = raw
        self._media_excess = media_excess
        self.content_type = b"application/json"
        self._members: Mapping[Any, Raw] | None = None
        self._fields: dict[str, Raw] | None = None
        self._objects: dict[int, list[dict[str, Raw]]] = {}

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self:
        encoded = {name: Raw(jsontext.encode(value)) for name, value in fields.items()}
        body = cls(jsontext.encode(encoded))
        body._index(encoded.items())
        return body

    @classmethod
    def parse(cls, raw: bytes, most_depth: int, charset: str = "") -> Self:
        """Checks a client's body. What is almost JSON (a BOM, UTF-16, half a surrogate pair) is repaired."""
        body = cls(raw if raw.isascii() and raw.startswith(b'{"') else _as_utf8(raw, charset))
        try:
            try:
                fields = body._index()
            except msgspec.DecodeError as error:
                if isinstance(error, msgspec.ValidationError) or b"\\u" not in body.raw:
                    raise
                body = cls(jsontext.replace_lone_surrogates(body.raw))
                fields = body._index()
            measured = body.raw
            if jsontext.SMALL < len(raw) <= jsontext.MOST_DECODED:
                measured = nesting.outline((body._members or {}).values(), body._objects_in)
            too_deep = nesting.deeper_than(measured, most_depth)
        except RecursionError:
            too_deep = True
        except jsontext.TooManyMembersError:
            raise invalid(f"The body has more than {jsontext.MOST_MEMBERS} fields.") from None
        except msgspec.ValidationError:
            raise invalid("The body must be a JSON object.", code="invalid_json") from None
        except msgspec.DecodeError as error:
            cause = error if raw.strip() else "it is empty"
            raise invalid(f"The body is not valid JSON: {cause}.", code="invalid_json") from None
        if too_deep:
            raise invalid(f"The body nests deeper than {most_depth} levels (limits.nesting).", code="limit_exceeded")
        names = "".join(fields)
        if len(fields) != len(body._members or ()) or names != names.casefold():
            refuse_ambiguous([str(key) for key in body._members or ()])
        return body

    def _index(self, written: Iterable[tuple[str, Raw]] | None = None) -> dict[str, Raw]:
        """`written` are its members, if we wrote it.

        Reading it again costs a translated 400 KB request 3 to 6% more CPU (see docs/benchmarks.md).
        """
        found = jsontext.members(self.raw) if written is None else jsontext.own_members(self.raw, written)
        self._members = found
        self._fields = dict(zip(map(str, found), found.values(), strict=False))
        return self._fields

    def __contains__(self, name: str) -> bool:
        return name in (self._fields or self._index())

    def get(self, name: str, default: Any = None) -> Any:
        value = (self._fields or self._index()).get(name)
        if value is None:
            return default
        if len(value) > jsontext.LARGE and memoryview(value)[0] != ord('"') and jsontext.dense(value):
            raise invalid(f"`{name}` holds too many values.", name, code="limit_exceeded")
        try:
            return msgspec.json.decode(value)
        except ValueError:
            raise invalid(f"`{name}` holds a number that is out of range.", param=name) from None

    def view(self, name: str) -> memoryview | None:
        value = (self._fields or self._index()).get(name)
        return None if value is None else memoryview(value)

    def views(self, names: Iterable[str]) -> list[memoryview]:
        fields = self._fields or self._index()
        return [] if fields.keys().isdisjoint(names) else [memoryview(fields[name]) for name in names if name in fields]

    def objects(self, name: str) -> Sequence[Mapping[str, Raw]] | None:
        value = (self._fields or self._index()).get(name)
        return None if value is None else self._objects_in(value)

    def _objects_in(self, value: Raw) -> list[dict[str, Raw]] | None:
        """A long list is read for its nesting and again for its prompt, so it is kept if that takes little memory."""
        if id(value) in self._objects:
            return self._objects[id(value)]
        found = jsontext.objects(value)
        if found and len(value) > jsontext.SMALL and _footprint(found) <= len(value) // 4:
            self._objects[id(value)] = found
        return found

    def spellings(self, names: Sequence[str]) -> list[str]:
        return [name for name in self._fields or self._index() if name.casefold() in names]

    def names(self) -> list[str]:
        return list(self._fields or self._index())

    def tokens(self) -> int:
        if self._media_excess is None:
            self._media_excess = estimate.media_excess(self._fields or self._index())
        return estimate.tokens(len(self.raw) - self._media_excess)

    def edited(self, changes: Mapping[str, Any]) -> Body:
        same_media = self._media_excess is not None and estimate.PROMPT_FIELDS.isdisjoint(changes)
        new = {name: Raw(jsontext.encode(value)) for name, value in changes.items() if value is not UNSET}
        raw = jsontext.splice(self.raw, {**changes, **new}, self._members)
        body = JsonBody(raw, self._media_excess if same_media else None)
        if len(raw) > jsontext.SMALL and self._members:
            old = [(str(key), value) for key, value in self._members.items()]
            kept = [(name, new.get(name, value)) for name, value in old if changes.get(name) is not UNSET]
            body._index([*kept, *(item for item in new.items() if item[0] not in self)])
        return body


def refuse_ambiguous(names: list[str]) -> None:
    """Some servers take the first of two fields, some the last, and Ollama ignores case."""
    seen = set()
    for name in names:
        folded = name.casefold()
        if folded in GUARDED:
            if name != folded or name in seen:
                raise invalid(f"The body must name `{folded}` only once, in lower case.", param=folded)
            seen.add(name)


def _footprint(objects: list[dict[str, Raw]]) -> int:
    """About how many bytes they take in memory. A queued call must hold little more than the queue counts."""
    names = list(chain.from_iterable(objects))
    return 128 * (len(objects) + len(names)) + 4 * sum(map(len, names))


def _as_utf8(raw: bytes, charset: str) -> bytes:
    """A byte-order mark, or the zero bytes of UTF-16 and UTF-32, outranks the stated charset."""
    marked = json.detect_encoding(raw)
    try:
        return raw.decode(charset if charset and marked == "utf-8" else marked).encode()
    except LookupError:
        message = f"The charset {charset[:40]!r} is not known. Use UTF-8."
        raise GatewayError(415, message, code="unsupported_media") from None
    except ValueError:
        raise invalid(f"The body is not valid {charset[:40] or 'UTF-8'}. Use UTF-8.", code="invalid_json") from None
