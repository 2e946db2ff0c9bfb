"""Vertex AI's batch jobs, Cloud Storage and Google's token service, after Google's discovery documents and SDKs."""

import base64
import email
import functools
import hashlib
import json
import re
import secrets
import time
from datetime import UTC, datetime
from urllib.parse import parse_qs

import google_crc32c
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt
from starlette.responses import JSONResponse, Response

from llmgate.testing import Refusal

from . import gemini
from .stand_in import StandIn, jsonl, question_in

PROJECT, LOCATION, BUCKET = "our-project", "us-central1", "our-bucket"
ACCOUNT = f"gateway@{PROJECT}.iam.gserviceaccount.com"
ENDED = ("SUCCEEDED", "PARTIALLY_SUCCEEDED", "FAILED", "EXPIRED", "CANCELLED")
PAGE = 2  # A server may return fewer than were asked for.


@functools.cache
def key_pair():
    key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private.decode(), key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)


def key_file(url, folder):
    info = {"type": "service_account", "client_email": ACCOUNT, "private_key": key_pair()[0]}
    (path := folder / "key.json").write_text(json.dumps(info | {"token_uri": f"{url}/token"}))
    return path


def page_of(request, name, entries):
    start = int(request.query_params.get("pageToken") or 0)
    more = {"nextPageToken": str(start + PAGE)} if len(entries) > start + PAGE else {}
    return JSONResponse(({name: entries[start : start + PAGE]} if entries else {}) | more)


class Vertex(StandIn):
    model = "gemini-3-flash-preview"
    steps = ("upload", "create", "poll", "list_files", "content", "delete")

    def __init__(self, states=("SUCCEEDED",)):
        self.states = states
        """What each job's polls say, in turn. The last one stays."""
        self.failure = lambda questions: None
        """The google.rpc.Status with which a job fails before it runs."""
        self.token_seconds = 3600
        self.tokens = {}
        self.refused = 0
        self.files, self.batches, self.lines, self._polls = {}, [], {}, {}
        jobs, objects = "/v1/projects/{project}/locations/{location}/batchPredictionJobs", "/storage/v1/b/{bucket}/o"
        routes = [
            ("POST", "/token", self.token),
            ("POST", jobs, self.create),
            ("GET", jobs, self.list),
            ("GET", jobs + "/{id}", self.poll),
            ("POST", jobs + "/{id}:cancel", self.cancel),
            ("POST", f"/upload{objects}", self.upload),
            ("GET", objects, self.list_files),
            ("GET", objects + "/{name:path}", self.content),
            ("GET", f"/download{objects}/{{name:path}}", self.content),
            ("DELETE", objects + "/{name:path}", self.delete),
        ]
        super().__init__(routes)

    @property
    def requests(self):
        return [[line.get("request") or line["body"] for line in lines] for lines in self.lines.values()]

    @property
    def cancelled(self):
        return [job for job in self.batches if "CANCELL" in job["state"]]

    def options(self, url, folder):
        place = {"project": PROJECT, "location": LOCATION, "bucket": f"gs://{BUCKET}/jobs"}
        reach = {"url": url, "storage_url": url, "credentials": str(key_file(url, folder))}
        return {"provider": "vertex", "models": {"big": self.model, "sim": "gemini-2.5-pro"}, **place, **reach}

    def admits(self, request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        admitted = request.url.path == "/token" or time.time() < self.tokens.get(token, 0)
        self.refused += not admitted
        return admitted

    def error(self, status, message):
        return JSONResponse({"error": {"code": status, "message": message}}, status)

    async def token(self, request):
        form = parse_qs((await request.body()).decode())
        assert form["grant_type"] == ["urn:ietf:params:oauth:grant-type:jwt-bearer"]
        claims = jwt.decode(form["assertion"][0], key_pair()[1])
        assert claims["iss"] == ACCOUNT
        assert "https://www.googleapis.com/auth/cloud-platform" in claims["scope"].split()
        self.tokens[token := f"ya29.{secrets.token_urlsafe()}"] = time.time() + self.token_seconds
        return JSONResponse({"access_token": token, "expires_in": self.token_seconds, "token_type": "Bearer"})

    async def upload(self, request):
        if request.path_params["bucket"] != BUCKET:
            return self.error(404, "The specified bucket does not exist.")
        name, content = request.query_params.get("name"), await request.body()
        if request.query_params["uploadType"] == "multipart":
            head = f"content-type: {request.headers['content-type']}\r\n\r\n".encode()
            about, content = (
                part.get_payload(decode=True) for part in email.message_from_bytes(head + content).get_payload()
            )
            name = json.loads(about)["name"]
        self.files[name] = content
        return JSONResponse(self._object(name))

    async def list_files(self, request):
        names = sorted(name for name in self.files if name.startswith(request.query_params.get("prefix", "")))
        return page_of(request, "items", list(map(self._object, names)))

    async def content(self, request):
        if (name := request.path_params["name"]) not in self.files:
            return self.error(404, "No such object.")
        if request.query_params.get("alt") != "media":
            return JSONResponse(self._object(name))
        return Response(self.files[name], headers={"x-goog-hash": f"crc32c={self._object(name)['crc32c']}"})

    async def delete(self, request):
        assert b"%2F" in request.scope["raw_path"] or "/" not in request.path_params["name"]
        found = self.files.pop(request.path_params["name"], None) is not None
        return Response(status_code=204) if found else self.error(404, "No such object.")

    def _object(self, name):
        sums = {"md5Hash": hashlib.md5(self.files[name]), "crc32c": google_crc32c.Checksum(self.files[name])}
        about = {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": str(len(self.files[name]))}
        return about | {kind: base64.b64encode(value.digest()).decode() for kind, value in sums.items()}

    async def create(self, request):
        assert request.path_params == {"project": PROJECT, "location": LOCATION}
        job = await request.json()
        assert job.keys() == {"displayName", "model", "inputConfig", "outputConfig"}
        assert job["inputConfig"]["instancesFormat"] == job["outputConfig"]["predictionsFormat"] == "jsonl"
        assert len(job["displayName"]) <= 128
        if not re.fullmatch(r"publishers/(google/models/gemini-.*|\w+/models/.*-maas)", job["model"]):
            return self.error(404, f"The PublisherModel projects/{PROJECT}/{job['model']} does not exist.")
        [uri] = job["inputConfig"]["gcsSource"]["uris"]
        job = self.add(**job)
        self.lines[job["name"]] = list(map(json.loads, self.files[uri.removeprefix(f"gs://{BUCKET}/")].splitlines()))
        return JSONResponse(job)

    def add(self, **fields):
        name = f"projects/123456789012/locations/{LOCATION}/batchPredictionJobs/{len(self.batches)}"
        created = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        job = {"name": name, "displayName": "other", "state": "JOB_STATE_PENDING", "createTime": created} | fields
        self.batches.insert(0, job)
        self._polls[name] = 0
        return job

    async def list(self, request):
        wanted = re.fullmatch(r'display_name="(.*)"|', request.query_params.get("filter", ""))[1]
        return page_of(request, "batchPredictionJobs", [j for j in self.batches if wanted in (None, j["displayName"])])

    async def poll(self, request):
        job = self._job(request)
        if job["state"] == "JOB_STATE_CANCELLING":
            job |= {"state": "JOB_STATE_CANCELLED", "error": {"code": 1, "message": "CANCELED"}}
        elif not self.held and job["state"].removeprefix("JOB_STATE_") not in ENDED:
            state = self.states[min(self._polls[job["name"]], len(self.states) - 1)]
            self._polls[job["name"]] += 1
            job |= await self._run(job) if state in ENDED else {}
            job["state"] = "JOB_STATE_FAILED" if "error" in job else f"JOB_STATE_{state}"
        return JSONResponse(job)

    async def cancel(self, request):
        if (job := self._job(request))["state"].removeprefix("JOB_STATE_") in ENDED:
            return self.error(400, "It has ended.")
        job["state"] = "JOB_STATE_CANCELLING"
        return JSONResponse({})

    def _job(self, request):
        return next(job for job in self.batches if job["name"].endswith(f"/{request.path_params['id']}"))

    async def _run(self, job):
        lines = self.lines[job["name"]]
        if failure := self.failure([question_in(line.get("request") or line["body"]) for line in lines]):
            return {"error": failure}
        result = self.open_result if job["model"].endswith("-maas") else self.gemini_result
        results = [await result(line) for line in reversed(lines) if self.reply(line.get("request") or line["body"])]
        prefix = job["outputConfig"]["gcsDestination"]["outputUriPrefix"].rstrip("/")
        folder = f"{prefix}/prediction-model-{job['createTime']}"
        names = (
            "predictions_0001.jsonl",
            "predictions_0002.jsonl",
            "incremental_predictions/chunk-1.jsonl",
        )
        for name, own in zip(names, (results[::2], results[1::2], results[:1]), strict=True):
            self.files[f"{folder}/{name}".removeprefix(f"gs://{BUCKET}/")] = jsonl(own)
        return {"outputInfo": {"gcsOutputDirectory": folder}, "completionStats": {"successfulCount": str(len(results))}}

    async def gemini_result(self, line):
        for label in line["request"].get("labels", {}).items():
            assert all(re.fullmatch(r"[a-z0-9_-]{1,63}", word) for word in label)
        said, status = gemini.generate(line["request"], self.reply(line["request"])), ""
        if isinstance(said, Refusal):
            error = {"code": said.status, "message": said.message, "status": "INVALID_ARGUMENT"}
            said, status = {}, f"Bad Request: {json.dumps({'error': error})}"
        return line | {"status": status, "processed_time": "2026-01-01T00:00:00.000+00:00", "response": said}

    async def open_result(self, line):
        assert (line["method"], line["url"] in ("/v1/chat/completions", "/v1/embeddings")) == ("POST", True)
        reply = await self.run(line["url"], line["body"])
        said = reply.json() if reply.is_success else {"error": reply.json()["error"] | {"code": reply.status_code}}
        return {"custom_id": line["custom_id"], "id": secrets.token_hex(8), "body": line["body"], "response": said}


class VertexOpenModels(Vertex):
    model = "meta/llama-3.3-70b-instruct-maas"
