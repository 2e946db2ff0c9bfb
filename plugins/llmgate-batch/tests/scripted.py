"""A hosted Batch API that does as a test says. It shares no code with `batches`, and the SDK's types check it."""

import asyncio
import contextlib
import email
import itertools
import json
import time
from collections import Counter

from openai.types import Batch, FileObject
from starlette.responses import JSONResponse, Response

from llmgate.testing import rig, serve

from .stand_in import KEY, StandIn

USAGE = {"prompt_tokens": 5, "completion_tokens": 3, "total_tokens": 8}
RULE = {"use": "prefix", "rules": [{"match": "batch/", "tags": {"tier": "batch"}}]}
QUICK = {"window": 0.02, "poll": 0.01, "longest_poll": 0.05}
QUEUE_FULL = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached in org-Ab12Cd34Ef56."}


def completion(message, model="theirs", count=1):
    finish = "tool_calls" if "tool_calls" in message else "stop"
    choices = [{"index": i, "message": {"role": "assistant"} | message, "finish_reason": finish} for i in range(count)]
    return {"id": "c", "object": "chat.completion", "created": 1, "model": model, "choices": choices, "usage": USAGE}


def response(body, status=200):
    return {"response": {"status_code": status, "request_id": "r", "body": body}, "error": None}


def echo(body):
    return response(completion({"content": body["messages"][-1]["content"]}, body["model"], body.get("n", 1)))


class Scripted(StandIn):
    steps = ("upload", "create", "poll", "content", "delete")

    def __init__(self, answer=echo, statuses=("completed",)):
        self.answer = answer
        """From a line's body to its result, or to None for no result."""
        self.statuses = statuses
        """What each job's polls say, in turn. The last one stays."""
        self.errors = lambda lines: []
        self.files, self.batches, self.lines = {}, [], {}
        self.filenames = {}
        self._ids, self._polls = itertools.count(), Counter()
        routes = [
            ("POST", "/files", self.upload),
            ("GET", "/files", self.list_files),
            ("GET", "/files/{id}/content", self.content),
            ("DELETE", "/files/{id}", self.delete),
            ("POST", "/batches", self.create),
            ("GET", "/batches", self.list),
            ("GET", "/batches/{id}", self.poll),
            ("POST", "/batches/{id}/cancel", self.cancel),
        ]
        super().__init__([(verb, f"/v1{path}", step) for verb, path, step in routes])

    @property
    def requests(self):
        return [[line["body"] for line in lines] for lines in self.lines.values()]

    @property
    def cancelled(self):
        return [batch for batch in self.batches if batch["status"].startswith("cancel")]

    async def result(self, line):
        return self.answer(line["body"])

    async def upload(self, request):
        head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + await request.body()).get_payload()
        form = {part.get_param("name", header="content-disposition"): part.get_payload(decode=True) for part in parts}
        assert form["purpose"] == b"batch"
        self.filenames[file_id := self._keep(form["file"])] = next(
            filter(None, (part.get_filename() for part in parts))
        )
        return JSONResponse(self._file(file_id))

    async def list_files(self, request):
        uploads = [self._file(file_id) for file_id in reversed(self.filenames) if file_id in self.files]
        return JSONResponse({"object": "list", "data": uploads, "has_more": False})

    def _file(self, file_id):
        file = {"id": file_id, "bytes": len(self.files[file_id]), "created_at": 1, "filename": self.filenames[file_id]}
        return FileObject(**file, object="file", purpose="batch", status="processed").to_dict()

    async def content(self, request):
        found = self.files.get(request.path_params["id"])
        return Response(status_code=404) if found is None else Response(found)

    async def delete(self, request):
        return JSONResponse({}, 404 if self.files.pop(request.path_params["id"], None) is None else 200)

    async def create(self, request):
        body = await request.json()
        lines = [json.loads(line) for line in self.files[body["input_file_id"]].splitlines()]
        assert {(line["method"], line["url"]) for line in lines} == {("POST", body["endpoint"])}
        assert len({line["custom_id"] for line in lines}) == len(lines)
        assert len({line["body"]["model"] for line in lines}) == 1
        assert not any({"stream", "stream_options"} & line["body"].keys() for line in lines)
        batch = self.add(**body)
        self.lines[batch["id"]] = lines
        return self._show(batch)

    def add(self, **fields):
        batch = {"id": f"batch_{next(self._ids)}", "object": "batch", "status": "validating", "endpoint": "/v1/other"}
        batch |= {"input_file_id": "other", "completion_window": "24h", "created_at": int(time.time())} | fields
        self.batches.insert(0, batch)
        return batch

    def restore(self, batch, lines):
        """Takes on a job that was submitted to another instance."""
        self.add(**batch)
        self.lines[batch["id"]] = lines
        self.files[batch["input_file_id"]] = "\n".join(map(json.dumps, lines)).encode()

    async def list(self, request):
        ids, limit = [batch["id"] for batch in self.batches], int(request.query_params.get("limit", 20))
        assert 1 <= limit <= 100
        rest = self.batches[ids.index(request.query_params["after"]) + 1 if "after" in request.query_params else 0 :]
        return JSONResponse({"object": "list", "data": rest[:limit], "has_more": len(rest) > limit})

    async def poll(self, request):
        batch = self._batch(request)
        if batch["status"] == "cancelling":
            await self._end(batch, "cancelled")
        elif not self.held and "request_counts" not in batch:
            status = self.statuses[min(self._polls[batch["id"]], len(self.statuses) - 1)]
            self._polls[batch["id"]] += 1
            batch["status"] = status
            if status in ("completed", "failed", "expired", "cancelled"):
                await self._end(batch, status)
        return self._show(batch)

    async def cancel(self, request):
        if "request_counts" in (batch := self._batch(request)):
            return JSONResponse({"error": {"message": "It has ended."}}, 409)
        batch["status"] = "cancelling"
        return self._show(batch)

    async def _end(self, batch, status):
        lines = self.lines[batch["id"]]
        batch |= {"status": status, "request_counts": {"total": len(lines), "completed": 0, "failed": 0}}
        if errors := self.errors(lines):
            batch |= {"status": "failed", "errors": {"object": "list", "data": errors}}
            return
        results = [{"custom_id": line["custom_id"], **said} for line in lines if (said := await self.result(line))]
        for name, good in (("output_file_id", True), ("error_file_id", False)):
            own = [r for r in reversed(results) if ((r["response"] or {}).get("status_code") == 200) == good]
            batch[name] = (
                self._keep("\n".join(json.dumps(r, ensure_ascii=False) for r in own).encode()) if own else None
            )

    def _keep(self, content):
        self.files[file_id := f"file-{next(self._ids)}"] = content
        return file_id

    def _batch(self, request):
        return next(batch for batch in self.batches if batch["id"] == request.path_params["id"])

    def _show(self, batch):
        Batch.model_validate(batch)
        return JSONResponse(batch)


class Simulating(Scripted):
    """Its lines run on a simulated model, as those of the other stand-ins do."""

    async def result(self, line):
        reply = await self.run(line["url"], line["body"])
        return response(reply.json(), reply.status_code)


def deferred(url, **options):
    return {"use": "deferred", "url": url, "api_key": KEY, "models": {"big": "theirs", "sim": "sim"}} | QUICK | options


def deferred_to(provider, url, folder, **options):
    return {"use": "deferred"} | provider.options(url, folder) | QUICK | options


@contextlib.asynccontextmanager
async def deferring(folder, provider, *servers, plugins=(), settings=None, **options):
    async with serve(provider.app, lifespan="off") as hosted:
        listed = [RULE, deferred_to(provider, hosted.url, folder, **options), *plugins]
        async with rig(*servers, plugins=listed, directory=folder, **settings or {}) as test:
            test.hosted = hosted
            yield test


def ask(test, text="Hello", **fields):
    return asyncio.ensure_future(test.chat(text, **{"model": "batch/big"} | fields))


def said(reply):
    """The answer, or the error's status and code."""
    body = reply.json()
    return body["choices"][0]["message"]["content"] if reply.is_success else (reply.status_code, body["error"]["code"])


async def jobs_are(test, condition):
    async with asyncio.timeout(10):
        while not condition((await test.gateway.status())["deferred"]["jobs"]):
            await asyncio.sleep(0.005)


async def gathered(test, count):
    await jobs_are(test, lambda jobs: sum(job["calls"] for job in jobs) == count)


async def cleaned_up(test, provider):
    await jobs_are(test, lambda jobs: not jobs)
    assert provider.files == {}
