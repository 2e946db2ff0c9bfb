"""/v1/files and /v1/batches. Every look-up is by owner, so another caller's id is just one that does not exist."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from llmgate import Count, GatewayError, invalid, read_json
from llmgate_batch.batches.jsonl import endpoint_of
from llmgate_batch.batches.objects import ENDPOINTS, Batch, File, JobSettings, Options, new_id, now
from llmgate_batch.batches.permissions import normalized
from llmgate_batch.batches.shares import Shares
from llmgate_batch.batches.store import Store
from llmgate_batch.batches.upload import Upload

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class Expiry(Struct):
    seconds: Count
    anchor: Literal["created_at"] = "created_at"


class CreateBatch(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class Api:
    def __init__(self, options: Options) -> None:
        self._options = options

    def connect(self, store: Store, changed: Callable[[], None]) -> None:
        self._store = store
        self._shares = Shares(store)
        self._changed = changed

    def routes(self) -> list[Route]:
        return [
            Route("/v1/files", self._upload, methods=["POST"]),
            Route("/v1/files", self._list_files),
            Route("/v1/files/{id}", self._show_file),
            Route("/v1/files/{id}", self._delete_file, methods=["DELETE"]),
            Route("/v1/files/{id}/content", self._content),
            Route("/v1/batches", self._create, methods=["POST"]),
            Route("/v1/batches", self._list_batches),
            Route("/v1/batches/{id}", self._show_batch),
            Route("/v1/batches/{id}/cancel", self._cancel, methods=["POST"]),
        ]

    async def _upload(self, request: Request) -> Response:
        async with self._shares.uploading(request.user.name):
            return _json(await Upload(request, self._store, self._shares, self._options).save())

    async def _list_files(self, request: Request) -> Response:
        query, limit = request.query_params, _limit(request, default=10_000, most=10_000)
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise invalid("`order` must be `asc` or `desc`.", "order")
        purpose, after = query.get("purpose") or None, query.get("after") or None
        return _page(await self._store.files(request.user.name, purpose, after, limit + 1, order), limit)

    async def _show_file(self, request: Request) -> Response:
        return _json(await self._file(request, request.path_params["id"]))

    async def _delete_file(self, request: Request) -> Response:
        file = await self._file(request, request.path_params["id"])
        await self._store.delete_file(file)
        return _json({"id": file.id, "object": "file", "deleted": True})

    async def _content(self, request: Request) -> Response:
        file = await self._file(request, request.path_params["id"])
        headers = {"x-content-type-options": "nosniff", "cache-control": "private, no-store"}
        path, name = self._store.file_path(file.id), f"{file.id}.jsonl"
        return FileResponse(path, headers=headers, media_type="application/octet-stream", filename=name)

    async def _create(self, request: Request) -> Response:
        revocable = await _is_revocable(request)  # Before the body, which a client can delay until its key is revoked.
        try:
            body = msgspec.convert(await read_json(request), CreateBatch)
        except msgspec.ValidationError as error:
            raise invalid(f"The batch is not valid: {error}.") from None
        if (endpoint := endpoint_of(body.endpoint)) not in ENDPOINTS:
            raise invalid(f"`endpoint` must be one of {', '.join(ENDPOINTS)}.", "endpoint")
        if not (window := re.fullmatch(r"([1-9][0-9]{0,5})([smhd])", body.completion_window)):
            raise invalid("`completion_window` must be a time such as `24h`, `90m` or `7d`.", "completion_window")
        file = await self._file(request, body.input_file_id)
        if file.purpose != "batch":
            raise invalid("That file is a batch's output, not an upload.", "input_file_id")
        await self._shares.require_space(request.user.name, file.bytes)
        created_at = now()
        batch = Batch(
            id=new_id("batch_"),
            endpoint=endpoint,
            input_file_id=file.id,
            completion_window=body.completion_window,
            metadata=body.metadata,
            created_at=created_at,
            expires_at=created_at + int(window[1]) * _SECONDS[window[2]],
        )
        keep = min(body.output_expires_after.seconds, self._options.keep) if body.output_expires_after else None
        settings, most = (
            JobSettings(normalized(request.user), revocable, keep or self._options.keep),
            self._options.max_jobs,
        )
        if not await self._store.add_batch(batch, settings, most):
            message = f"You have {most} unfinished batches (max_jobs). Wait for one to end, or cancel one."
            raise GatewayError(429, message, code="too_many_jobs")
        self._changed()
        return _json(batch)

    async def _list_batches(self, request: Request) -> Response:
        after, limit = request.query_params.get("after") or None, _limit(request, default=20, most=100)
        return _page(await self._store.batches(request.user.name, after, limit + 1), limit)

    async def _show_batch(self, request: Request) -> Response:
        return _json(await self._batch(request))

    async def _cancel(self, request: Request) -> Response:
        def cancel(batch: Batch) -> None:
            if batch.status in ("validating", "in_progress"):
                batch.set_status("cancelling")
            elif batch.status not in ("cancelling", "cancelled"):
                message = f"The batch cannot be cancelled: its status is {batch.status}."
                raise GatewayError(409, message, code="batch_not_cancellable", headers={"x-should-retry": "false"})

        batch = await self._store.update((await self._batch(request)).id, cancel)
        self._changed()
        return _json(batch)

    async def _file(self, request: Request, file_id: str) -> File:
        if (file := await self._store.file(request.user.name, file_id)) is None:
            raise GatewayError(404, f"There is no file {file_id[:100]!r}. It may have expired.", code="file_not_found")
        return file

    async def _batch(self, request: Request) -> Batch:
        batch_id = request.path_params["id"]
        if (batch := await self._store.batch(request.user.name, batch_id)) is None:
            raise GatewayError(404, f"There is no batch {batch_id[:100]!r}.", code="batch_not_found")
        return batch


def _limit(request: Request, *, default: int, most: int) -> int:
    asked = request.query_params.get("limit", str(default))
    if not re.fullmatch(r"[0-9]{1,9}", asked) or not 1 <= int(asked) <= most:
        raise invalid(f"`limit` must be a whole number from 1 to {most}.", "limit")
    return int(asked)


def _page(found: Sequence[File | Batch], limit: int) -> Response:
    """`found` has one more than `limit` if there is another page."""
    data = found[:limit]
    # OpenAI's schema requires strings here, even of an empty list.
    ends = {"first_id": data[0].id if data else "", "last_id": data[-1].id if data else ""}
    return _json({"object": "list", "data": data, **ends, "has_more": len(found) > limit})


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


async def _is_revocable(request: Request) -> bool:
    """Whether an authenticator lists the caller, so that its absence later means that its key was revoked."""
    caller = request.user
    if caller.key_id is not None:
        return not caller.signed_in
    return any(key.key_id is None for key in await request.app.callers(caller.name))
