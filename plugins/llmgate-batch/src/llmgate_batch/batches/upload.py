"""Streams an upload to its place in the store, within the limits."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

import multipart
from starlette.requests import Request

from llmgate import GatewayError, invalid
from llmgate_batch.batches.jsonl import BAD_ENCODING, BadLineError, numbered_lines
from llmgate_batch.batches.objects import File, Options, Problem, new_id
from llmgate_batch.batches.shares import Shares
from llmgate_batch.batches.store import Store
from llmgate_batch.storage import store_errors, sync, write_file

_FORM_BYTES = 64 * 1024  # For all that is not the file.
_IDLE_SECONDS = 300
_SLOWEST_BYTES_A_SECOND = 1024
_DEFAULT_LABEL = "iso-8859-1"  # Some clients put it on every text part, so it says nothing of the file.


class Upload:
    def __init__(self, request: Request, store: Store, shares: Shares, options: Options) -> None:
        self._request = request
        self._store = store
        self._shares = shares
        self._options = options
        self._fields: dict[str, bytes] = {}
        self._part = ""
        self._filename: str | None = None
        self._charset: str | None = None

    async def save(self) -> File:
        """Leaves nothing behind unless all is well."""
        (boundary, declared), owner = self._check_headers(), self._request.user.name
        await self._shares.require_space(owner, declared)
        path = self._store.file_path(file_id := new_id("file-"))
        try:
            with store_errors():
                await self._receive(boundary, path)
                keep = self._check_fields()
                await asyncio.to_thread(self._check_text, path)
            file = self._store.new_file(file_id, path.stat().st_size, self._filename or "upload.jsonl", "batch", keep)
            await self._shares.require_space(owner, file.bytes, written=True)  # It may have declared no size.
            await self._store.add_file(owner, file)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return file

    def _check_headers(self) -> tuple[str, int]:
        """Returns the boundary and the declared size."""
        headers = self._request.headers
        kind, parameters = multipart.parse_options_header(headers.get("content-type", ""))
        if kind != "multipart/form-data" or not parameters.get("boundary"):
            message = "/v1/files takes multipart/form-data, as from `curl -F purpose=batch -F file=@requests.jsonl`."
            raise GatewayError(415, message, code="unsupported_media")
        declared = headers.get("content-length", "")
        size = int(declared[:19]) if declared.isdecimal() else 0
        self._check_size(size - _FORM_BYTES)
        return str(parameters["boundary"]), size

    async def _receive(self, boundary: str, path: Path) -> None:
        try:
            with path.open("wb") as file, multipart.PushMultipartParser(boundary, max_segment_count=16) as parser:
                async for chunk in self._chunks():
                    await asyncio.to_thread(self._write_chunk, parser, chunk, file)
                await asyncio.to_thread(sync, file)
        except multipart.MultipartError as error:
            raise invalid(f"The form is malformed: {error}") from None

    async def _chunks(self) -> AsyncIterator[bytes]:
        """Each byte earns a little time, so that a trickle ends as silence does."""
        stream, received, clock = self._request.stream(), 0, asyncio.get_running_loop().time
        deadline = clock() + _IDLE_SECONDS
        try:
            while chunk := await asyncio.wait_for(anext(stream), deadline - clock()):
                deadline = min(deadline + len(chunk) / _SLOWEST_BYTES_A_SECOND, clock() + _IDLE_SECONDS)
                received += len(chunk)
                self._check_size(received - _FORM_BYTES)
                yield chunk
        except TimeoutError:
            raise GatewayError(408, "The upload stalled, or was too slow.", code="upload_timeout") from None

    def _write_chunk(self, parser: multipart.PushMultipartParser, chunk: bytes, file: BinaryIO) -> None:
        self._store.require_space(len(chunk))
        for event in parser.parse(chunk):
            if isinstance(event, multipart.MultipartSegment):
                self._part = event.name or ""
                if self._part == "file":
                    if self._filename is not None:
                        raise invalid("Upload one `file` at a time.", "file")
                    self._filename, self._charset = (event.filename or "")[:255], event.charset
            elif event and self._part == "file":
                self._check_size(file.tell() + len(event))
                file.write(event)
            elif event:
                self._fields[self._part] = self._fields.get(self._part, b"") + event
                if sum(map(len, self._fields.values())) > _FORM_BYTES:
                    raise invalid("The requests must be in the form's field `file`.", "file")

    def _check_fields(self) -> float:
        """Returns how long to keep the file."""
        if self._filename is None:
            raise invalid("The form has no `file`.", "file")
        if self._fields.get("purpose", b"").strip() != b"batch":
            raise invalid("`purpose` must be `batch`: this gateway keeps no other files.", "purpose")
        seconds = self._fields.get("expires_after[seconds]")
        if seconds is not None and not (seconds.isdigit() and len(seconds) < 12 and int(seconds)):
            raise invalid("`expires_after[seconds]` must be a positive whole number.", "expires_after")
        return int(seconds) if seconds else self._options.keep

    def _check_text(self, path: Path) -> None:
        if (problem := self._check_lines(path)) and self._charset and self._charset.lower() != _DEFAULT_LABEL:
            with suppress(LookupError, ValueError):
                write_file(path, _as_utf8(path, self._charset))
                problem = self._check_lines(path)
        if problem:
            raise invalid(problem.message, "file", code=problem.code)

    def _check_lines(self, path: Path) -> Problem | None:
        """Returns the problem of the first line that cannot be decoded."""
        most, count = self._options.max_lines, 0
        with closing(numbered_lines(path, self._request.app.limits.body_bytes)) as lines:
            for count, (number, line) in enumerate(lines, 1):
                if count > most:
                    raise _too_large(f"{most} requests (max_lines)")
                if isinstance(line, BadLineError) and line.code == BAD_ENCODING:
                    return line.at(number)
        if not count:
            raise invalid("The file is empty.", "file")
        return None

    def _check_size(self, size: int) -> None:
        if size > self._options.max_bytes:
            raise _too_large(f"{self._options.max_bytes} bytes (max_bytes)")


def _too_large(limit: str) -> GatewayError:
    return GatewayError(413, f"The file has more than {limit}.", code="limit_exceeded")


def _as_utf8(path: Path, charset: str) -> Iterator[bytes]:
    with path.open(encoding=charset, newline="") as text:
        yield from map(str.encode, iter(lambda: text.read(1024 * 1024), ""))
