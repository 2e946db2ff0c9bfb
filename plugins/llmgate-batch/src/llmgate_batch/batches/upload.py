"""Streams an upload to its place in the store, within the limits."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import multipart  # type: ignore[import-untyped]
from starlette.requests import Request

from llmgate import GatewayError
from llmgate_batch.batches.jsonl import numbered_lines
from llmgate_batch.batches.objects import File, Options, new_id
from llmgate_batch.batches.store import Store
from llmgate_batch.storage import store_errors

_FORM_BYTES = 64 * 1024  # For all that is not the file.
_IDLE_SECONDS = 300


class Upload:
    def __init__(self, request: Request, store: Store, options: Options) -> None:
        self._request = request
        self._store = store
        self._options = options
        self._fields: dict[str, bytes] = {}
        self._part = ""
        self._filename: str | None = None
        self._size = 0

    async def save(self) -> File:
        """Leaves nothing behind unless all is well."""
        boundary, file_id = self._check_headers(), new_id("file-")
        path = self._store.file_path(file_id)
        try:
            with store_errors():
                await self._receive(boundary, path)
                keep = self._check_fields()
                await asyncio.to_thread(self._check_lines, path)
            file = self._store.new_file(file_id, self._size, self._filename or "upload.jsonl", "batch", keep)
            await self._store.add_file(self._request.user.name, file)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return file

    def _check_headers(self) -> str:
        headers = self._request.headers
        kind, parameters = multipart.parse_options_header(headers.get("content-type", ""))
        if kind != "multipart/form-data" or not parameters.get("boundary"):
            message = "/v1/files takes multipart/form-data, as from `curl -F purpose=batch -F file=@requests.jsonl`."
            raise GatewayError(415, message, code="unsupported_media")
        declared = headers.get("content-length", "")
        size = int(declared[:19]) if declared.isdecimal() else 0
        if size > self._options.max_bytes + _FORM_BYTES:
            raise self._too_large()
        self._store.require_space(size)
        return str(parameters["boundary"])

    async def _receive(self, boundary: str, path: Path) -> None:
        try:
            with path.open("wb") as file, multipart.PushMultipartParser(boundary, max_segment_count=16) as parser:
                async for chunk in self._chunks():
                    await asyncio.to_thread(self._write_chunk, parser, chunk, file)
                await asyncio.to_thread(_sync, file)
        except multipart.MultipartError as error:
            raise _invalid(f"The form is malformed: {error}") from None

    async def _chunks(self) -> AsyncIterator[bytes]:
        stream, received = self._request.stream(), 0
        try:
            while chunk := await asyncio.wait_for(anext(stream), _IDLE_SECONDS):
                received += len(chunk)
                if received > self._options.max_bytes + _FORM_BYTES:
                    raise self._too_large()
                yield chunk
        except TimeoutError:
            raise GatewayError(408, f"The upload stalled for {_IDLE_SECONDS} s.", code="upload_timeout") from None

    def _write_chunk(self, parser: multipart.PushMultipartParser, chunk: bytes, file: BinaryIO) -> None:
        self._store.require_space(len(chunk))
        for event in parser.parse(chunk):
            if isinstance(event, multipart.MultipartSegment):
                self._part = event.name or ""
                if self._part == "file":
                    if self._filename is not None:
                        raise _invalid("Upload one `file` at a time.", "file")
                    self._filename = (event.filename or "")[:255]
            elif event and self._part == "file":
                self._size += len(event)
                if self._size > self._options.max_bytes:
                    raise self._too_large()
                file.write(event)
            elif event:
                self._fields[self._part] = self._fields.get(self._part, b"") + event
                if sum(map(len, self._fields.values())) > _FORM_BYTES:
                    raise _invalid("The requests must be in the form's field `file`.", "file")

    def _check_fields(self) -> float:
        """Returns how long to keep the file."""
        if self._filename is None:
            raise _invalid("The form has no `file`.", "file")
        if self._fields.get("purpose", b"").strip() != b"batch":
            raise _invalid("`purpose` must be `batch`: this gateway keeps no other files.", "purpose")
        seconds = self._fields.get("expires_after[seconds]")
        if seconds is not None and not (seconds.isdigit() and len(seconds) < 12 and int(seconds)):
            raise _invalid("`expires_after[seconds]` must be a positive whole number.", "expires_after")
        return int(seconds) if seconds else self._options.keep

    def _check_lines(self, path: Path) -> None:
        most = self._options.max_lines
        with closing(numbered_lines(path, self._request.app.limits.body_bytes)) as lines:
            count = sum(1 for _ in islice(lines, most + 1))
        if count > most:
            raise GatewayError(413, f"The file has more than {most} requests (max_lines).", code="limit_exceeded")
        if not count:
            raise _invalid("The file is empty.", "file")

    def _too_large(self) -> GatewayError:
        message = f"The file is larger than {self._options.max_bytes} bytes (max_bytes)."
        return GatewayError(413, message, code="limit_exceeded")


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _invalid(message: str, param: str | None = None) -> GatewayError:
    return GatewayError(400, message, code="invalid_request", param=param)
