"""One line for each call."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Annotated, Literal, TextIO

import msgspec
from msgspec import Meta

from llmgate import Record, checked, hookimpl

_OWN_HANDLER_BATCH_SECONDS = 0.1


class LineHandler(logging.StreamHandler[TextIO]):
    """The handler that `llmgate serve` uses. It only writes text, so several calls may share one of its records.

    A record for each call costs a request 6% more CPU (see docs/benchmarks.md).
    """


class Log:
    """Logs each call, with no prompt and no key."""

    @checked
    def __init__(
        self,
        format: Literal["text", "json"] = "text",
        logger: str = "llmgate.calls",
        batch_seconds: Annotated[float, Meta(ge=0, le=60)] | None = None,
    ) -> None:
        self._line = _text if format == "text" else _json
        self._logger = logging.getLogger(logger)
        self._batch_seconds = batch_seconds
        self._records: list[Record] = []
        self._timer: asyncio.TimerHandle | None = None

    @hookimpl
    def observe(self, record: Record) -> None:
        self._records.append(record)
        if not self._batch_seconds:
            self._flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._batch_seconds, self._flush)

    @hookimpl
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if self._batch_seconds is None and any(isinstance(h, LineHandler) for h in self._logger.handlers):
            self._batch_seconds = _OWN_HANDLER_BATCH_SECONDS
        try:
            yield
        finally:
            self._flush()

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        records, self._records, self._timer = self._records, [], None
        if records and self._logger.isEnabledFor(logging.INFO):
            self._logger.info("%s", "\n".join(map(self._line, records)))


def _text(record: Record) -> str:
    usage = record.usage
    line = (
        f"{_timestamp(int(record.started))} {record.id} {record.status} {record.outcome} {_word(record.path)}"
        f" caller={_word(record.caller)} model={_word(record.requested_model)} backend={_word(record.backend)}"
        f" tokens={'~' if usage.estimated else ''}{usage.prompt_tokens}+{usage.completion_tokens}"
        f" cached={usage.cached_tokens} wait={int(record.waited * 1000)}ms"
        f" first={int((record.first_event or 0) * 1000)}ms total={int(record.duration * 1000)}ms"
    )
    if record.team is not None:
        line += f" team={_word(record.team)}"
    if record.attempts:
        line += f" why={_word(record.attempts[-1].reason)}"
    if waited_for := record.waited_for:
        line += f" waited_for={_word(waited_for)}"
    if len(record.attempts) > 1:
        line += f" attempts={len(record.attempts)}"
    for name, note in record.notes.items():
        line += f" {_word(name)}={json.dumps(note, separators=(',', ':'), default=str)}"
    return f"{line} error={json.dumps(record.error)}" if record.error else line


def _json(record: Record) -> str:
    derived = {"waited": record.waited, "waited_in_vain": record.waited_in_vain, "usage": record.usage}
    fields = msgspec.structs.asdict(record) | derived
    line = msgspec.json.encode(fields, enc_hook=str).decode()
    # Some readers take U+2028 and its kin for the end of a line.
    return line if line.isascii() else json.dumps(json.loads(line), separators=(",", ":"))


@lru_cache(maxsize=1024)
def _word(text: str | None) -> str:
    """A name that a caller or a backend chose cannot start a line or a field of its own."""
    if not text:
        return "-"
    return text if text.isprintable() and not any(char in text for char in ' "=') else json.dumps(text)


@lru_cache(maxsize=8)
def _timestamp(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
