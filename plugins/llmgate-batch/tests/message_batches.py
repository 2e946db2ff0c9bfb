"""Anthropic's Message Batches, as its SDK's source describes them. The SDK's types check every answer."""

import re
import secrets
from datetime import UTC, datetime, timedelta

from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse
from starlette.responses import JSONResponse, Response

from .stand_in import KEY, StandIn, jsonl, question_in

ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
ERROR_TYPES |= {413: "request_too_large", 429: "rate_limit_error", 529: "overloaded_error"}
OUTCOMES = ("processing", "succeeded", "errored", "canceled", "expired")


class MessageBatches(StandIn):
    model = "claude-sonnet-4-5"
    kind = "anthropic"
    steps = ("list", "create", "poll", "content", "delete")

    def __init__(self):
        self.batches = []
        """Newest first, with those that were deleted."""
        self.files, self.lines, self.headers = {}, {}, {}
        self.expiring = set()
        """The questions that a job does not come to in time."""
        self.invalid = set()
        """The questions for which a job is refused at once."""
        self._results = {}
        routes = [
            ("POST", "", self.create),
            ("GET", "", self.list),
            ("GET", "/{id}", self.poll),
            ("DELETE", "/{id}", self.delete),
            ("POST", "/{id}/cancel", self.cancel),
            ("GET", "/{id}/results", self.content),
        ]
        super().__init__([(verb, f"/v1/messages/batches{path}", step) for verb, path, step in routes])

    @property
    def requests(self):
        return [[line["params"] for line in lines] for lines in self.lines.values()]

    @property
    def cancelled(self):
        return [batch for batch in self.batches if batch["cancel_initiated_at"]]

    def options(self, url, folder):
        return super().options(url, folder) | {"provider": "anthropic"}

    def admits(self, request):
        return "anthropic-version" in request.headers and (
            request.headers.get("x-api-key") == KEY or super().admits(request)
        )

    def error(self, status, message):
        error = {"type": ERROR_TYPES.get(status, "api_error"), "message": message}
        return JSONResponse({"type": "error", "error": error, "request_id": "req_1"}, status)

    async def create(self, request):
        assert request.headers["content-type"] == "application/json"
        lines = (await request.json())["requests"]
        assert len({line["custom_id"] for line in lines}) == len(lines)
        for number, line in enumerate(lines):
            assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", line["custom_id"])
            assert "stream" not in line["params"]
            if (question := question_in(line["params"])) in self.invalid:
                return self.error(400, f"requests.{number}.params: {question!r} is not valid")
        batch = self.add(len(lines))
        self.files[batch["id"]] = self.lines[batch["id"]] = lines
        self.headers[batch["id"]] = {name: value for name, value in request.headers.items() if "anthropic" in name}
        return self._show(batch, request)

    def add(self, count):
        """Alone, this makes a job of another program in the same workspace."""
        now = datetime.now(UTC)
        batch = {"id": f"msgbatch_{secrets.token_hex(12)}", "type": "message_batch", "processing_status": "in_progress"}
        batch |= {"created_at": now.isoformat(), "expires_at": (now + timedelta(days=1)).isoformat()}
        batch |= dict.fromkeys(("archived_at", "cancel_initiated_at", "ended_at", "results_url"))
        batch["request_counts"] = dict.fromkeys(OUTCOMES, 0) | {"processing": count}
        self.batches.insert(0, batch)
        return batch

    async def end(self, batch):
        others = [{"custom_id": f"other-{number}"} for number in range(batch["request_counts"]["processing"])]
        lines = reversed(self.lines.get(batch["id"], others))
        results = [{"custom_id": line["custom_id"], "result": await self._result(batch, line)} for line in lines]
        for result in results:
            MessageBatchIndividualResponse.model_validate(result)
        self._results[batch["id"]] = jsonl(results)
        counts = {name: sum(line["result"]["type"] == name for line in results) for name in OUTCOMES}
        batch |= {"processing_status": "ended", "ended_at": datetime.now(UTC).isoformat(), "request_counts": counts}

    async def list(self, request):
        await self._advance()
        listed = [batch for batch in self.batches if "deleted" not in batch]
        limit, after = int(request.query_params.get("limit", 20)), request.query_params.get("after_id")
        assert 1 <= limit <= 1000
        rest = listed[[batch["id"] for batch in listed].index(after) + 1 :] if after else listed
        page = rest[:limit]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": None, "last_id": None}
        return JSONResponse({"data": page, "has_more": len(rest) > limit, **ends})

    async def poll(self, request):
        await self._advance()
        return self._show(batch, request) if (batch := self._batch(request)) else self.error(404, "Not found.")

    async def cancel(self, request):
        if (batch := self._batch(request))["processing_status"] == "ended":
            return self.error(400, "It has ended.")
        batch |= {"processing_status": "canceling", "cancel_initiated_at": datetime.now(UTC).isoformat()}
        return self._show(batch, request)

    async def content(self, request):
        found = self._batch(request) and self._results.get(request.path_params["id"])
        return Response(found, media_type="application/binary") if found else self.error(404, "No results.")

    async def delete(self, request):
        if not (batch := self._batch(request)):
            return self.error(404, "Not found.")
        if batch["processing_status"] != "ended":
            return self.error(400, "It has not ended.")
        batch["deleted"] = True
        self.files.pop(batch["id"], None)
        return JSONResponse({"id": batch["id"], "type": "message_batch_deleted"})

    async def _advance(self):
        for batch in [batch for batch in self.batches if batch["id"] in self.lines]:
            if batch["id"] not in self._results and (batch["cancel_initiated_at"] or not self.held):
                self._results[batch["id"]] = None  # So that two requests do not both run it.
                await self.end(batch)

    async def _result(self, batch, line):
        if batch["cancel_initiated_at"] or "params" not in line:
            return {"type": "canceled"}
        if question_in(line["params"]) in self.expiring:
            return {"type": "expired"}
        reply = await self.run("/v1/messages", line["params"], self.headers[batch["id"]])
        said = reply.json()
        return {"type": "succeeded", "message": said} if reply.is_success else {"type": "errored", "error": said}

    def _batch(self, request):
        return next((b for b in self.batches if b["id"] == request.path_params["id"] and "deleted" not in b), None)

    def _show(self, batch, request):
        if batch["processing_status"] == "ended":
            batch["results_url"] = f"{request.base_url}v1/messages/batches/{batch['id']}/results"
        MessageBatch.model_validate(batch)
        return JSONResponse(batch)
