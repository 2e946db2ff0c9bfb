"""Counts a call's images, its seconds of audio or its characters of speech."""

import asyncio
import io
import math
from typing import Any

import msgspec
from msgspec import Struct
from tinytag import TinyTag

from llmgate import Attempt, Call, Reply
from llmgate_ledger.rates import Unit

_MOST = 1_000_000_000
_USUAL_KILOBITS = 128  # A second, for a file that does not state its length.
_MOST_READS = 20_000
_UNITS: dict[str, Unit] = {
    "/v1/images/generations": "image",
    "/v1/images/edits": "image",
    "/v1/images/variations": "image",
    "/v1/audio/transcriptions": "second",
    "/v1/audio/translations": "second",
    "/v1/audio/speech": "character",
}


class Media(Struct, frozen=True):
    unit: Unit = ""
    quantity: int = 0

    def used_by(self, attempt: Attempt) -> int:
        """Audio and text are input, so they count after a hang-up, as a prompt does. Images are output."""
        left_early = attempt.outcome == "cancelled" and self.unit != "image"
        return self.quantity if left_early or attempt.first_event is not None else 0


NO_MEDIA = Media()


class _Images(Struct):
    data: list[msgspec.Raw]


class _Transcript(Struct):
    usage: Any = None
    duration: Any = None


class _LimitedReads(io.BytesIO):
    """The parser would search all of a damaged file for a header, a few bytes at a time, and take seconds."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise ValueError("no header was found")
        return super().read(size)


async def requested(call: Call) -> Media:
    unit = _UNITS.get(call.route.backend_path)
    if unit is None:
        return NO_MEDIA
    if unit == "image":
        return Media(unit, _whole(call.get("n")) or 1)
    if unit == "character":
        text = call.get("input")
        return Media(unit, len(text if isinstance(text, str) else call.body.view("input") or b""))
    return Media(unit, await asyncio.to_thread(_seconds, call.body.view("file") or memoryview(call.body.raw)))


def answered(asked: Media, reply: Reply) -> Media:
    """The answer's own count, where it has one."""
    try:
        if asked.unit == "image":
            return Media(asked.unit, len(msgspec.json.decode(reply.body, type=_Images).data))
        if asked.unit == "second":
            said = msgspec.json.decode(reply.body, type=_Transcript)
            billed = said.usage.get("seconds") if isinstance(said.usage, dict) else None
            return Media(asked.unit, _whole(billed) or _whole(said.duration) or asked.quantity)
    except (ValueError, RecursionError):  # A stream, or plain text.
        pass
    return asked


def _seconds(file: memoryview) -> int:
    try:
        audio = TinyTag.get(file_obj=_LimitedReads(file), tags=False)
        stated, kilobits = audio.duration, audio.bitrate
    except Exception:  # Any bytes may come, and the backend is the judge of them.
        stated = kilobits = None
    by_size = len(file) * 8 / 1000 / (kilobits or _USUAL_KILOBITS)
    # A WAV file that was written to a pipe states the largest length there is.
    believable = stated and not (kilobits and stated > 10 * by_size)
    return _whole(stated if believable else by_size)


def _whole(value: object) -> int:
    """Rounded up, and 0 if it is no positive number. Some servers read and write numbers as strings."""
    try:
        number = float(value) if isinstance(value, int | float | str) else 0
    except ValueError:
        return 0
    except OverflowError:
        return _MOST
    return math.ceil(min(number, _MOST)) if number > 0 else 0
