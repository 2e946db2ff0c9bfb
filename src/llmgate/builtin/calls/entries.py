"""What is kept of a call."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llmgate import Call, Gateway, Record, Wait

FORMAT = 1
"""A field that is added to `Entry` or `Record` with a default needs no new one."""
_LONGEST_ID = 200
_LONGEST_TEXT = 2200


class Entry(Struct, omit_defaults=True):
    record: Record
    client_request_id: str | None = None
    backends_said: dict[int, str] = {}
    """By the attempt's index."""
    client_was_told: str | None = None
    running: bool = False
    waiting: list[Wait] = []

    @property
    def outcome(self) -> str:
        return "running" if self.running else self.record.outcome


_ENCODER = msgspec.json.Encoder(enc_hook=str)
decode = msgspec.json.Decoder(Entry).decode


def encode(entry: Entry) -> bytes:
    try:
        return _ENCODER.encode(entry)
    except (TypeError, ValueError):  # A plugin's note is not JSON.
        notes = {name: ascii(note) for name, note in entry.record.notes.items()}
        return _ENCODER.encode(replace(entry, record=replace(entry.record, notes=notes)))


def ended(call: Call) -> bytes:
    return encode(_entry(call, call.record))


def running(gateway: Gateway, calls: Iterable[Call]) -> Iterator[Entry]:
    """These calls as they stand now."""
    now, queued = time.time(), defaultdict[str, list[Wait]](list)
    for call in gateway.waiting:
        if call.claim.wait is not None:
            queued[call.id].append(call.claim.wait)
    for call in calls:
        record = replace(call.record, duration=now - call.record.started)
        record.backend = record.backend or (record.attempts[-1].backend if record.attempts else None)
        waits = [replace(wait, waited=now - wait.started) for wait in queued[call.id]]
        yield replace(_entry(call, record), running=True, waiting=waits)


def _entry(call: Call, record: Record) -> Entry:
    headers, entry = call.headers.raw, Entry(record)
    if own_id := headers.get(b"x-request-id") or headers.get(b"x-client-request-id"):
        entry.client_request_id = shortened_id(own_id.decode(errors="replace"))
    for index, text in call.error_texts.items():
        if index is None:
            entry.client_was_told = text[:_LONGEST_TEXT]
        else:
            entry.backends_said[index] = text[:_LONGEST_TEXT]
    return entry


def shortened_id(given: str) -> str:
    return given.strip()[:_LONGEST_ID]
