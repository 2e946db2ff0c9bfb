"""Vertex AI's batch prediction. Each job has a folder of its own in Cloud Storage, whose URI is its file's id."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from llmgate_batch.deferred.api import Api, StatusError
from llmgate_batch.deferred.openai import upload_name
from llmgate_batch.deferred.provider import Progress, ProviderError, Result, Traits
from llmgate_batch.deferred.vertex import lines
from llmgate_batch.deferred.vertex.bucket import Bucket

# Objects, projects, service accounts and tokens.
PRIVATE = re.compile(
    r"gs://[^\s\"']+|(?<=projects/)[^/\s\"']+|(?<![\w.-])[\w.-]+@[\w.-]+\.gserviceaccount\.com"
    r"|\bya29\.[\w.-]+|(?:(?<=project )|(?<=project_number:))\d+"
)
_INPUT, _OUTPUT = "input.jsonl", "output/"
_ENDED: dict[str, Literal["completed", "failed", "expired", "cancelled"]] = {
    "JOB_STATE_SUCCEEDED": "completed",
    "JOB_STATE_PARTIALLY_SUCCEEDED": "completed",
    "JOB_STATE_FAILED": "failed",
    "JOB_STATE_EXPIRED": "expired",
    "JOB_STATE_CANCELLED": "cancelled",
}
_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 3, 8
_ABOUT_THE_JOB = (0, 1, 4, 5, 7, 8, 16)
"""The codes for no error, a cancel, a deadline, a missing object, a permission, a quota and credentials."""


class _Status(Struct):
    code: int = 0
    message: str = ""


class _Destination(Struct, rename="camel"):
    output_uri_prefix: str = ""


class _Output(Struct, rename="camel"):
    gcs_destination: _Destination = field(default_factory=_Destination)


class _Counts(Struct, rename="camel"):
    successful_count: int | str = 0


class _Job(Struct, rename="camel"):
    name: str
    display_name: str = ""
    state: str = ""
    error: _Status = field(default_factory=_Status)
    output_config: _Output = field(default_factory=_Output)
    completion_stats: _Counts = field(default_factory=_Counts)


class _Page(Struct, rename="camel"):
    batch_prediction_jobs: list[_Job] = []
    next_page_token: str = ""


class VertexProvider:
    # A job may be queued for three days, and then run for one.
    traits = Traits("gemini", ("chat", "embeddings"), lines.prepare, days=5)

    def __init__(self, api: Api, bucket: Bucket, parent: str) -> None:
        self._api = api
        self._bucket = bucket
        self._jobs = f"{parent}/batchPredictionJobs"

    async def upload(self, path: str, bodies: Mapping[str, bytes]) -> str:
        # The same calls may have been in an earlier job, which `find` must not take for this one.
        folder = f"{self._bucket.folder}{upload_name(bodies)}-{secrets.token_hex(6)}/"
        await self._bucket.write(folder + _INPUT, await asyncio.to_thread(lines.input_file, path, bodies))
        return folder

    async def find_uploads(self, custom_ids: Sequence[str]) -> Sequence[str]:
        return await self._bucket.starting_with(self._bucket.folder + upload_name(custom_ids))

    async def create(self, path: str, file_id: str) -> str:
        job = {
            "displayName": _display_name(file_id),
            "model": lines.model_of(path),
            "inputConfig": {"instancesFormat": "jsonl", "gcsSource": {"uris": [file_id + _INPUT]}},
            "outputConfig": {"predictionsFormat": "jsonl", "gcsDestination": {"outputUriPrefix": file_id + _OUTPUT}},
        }
        try:
            return (await self._api.json(_Job, "POST", self._jobs, json=job)).name
        except StatusError as error:
            if error.status == 429:  # The quota of jobs at once.
                raise ProviderError(str(error), error.status, queue_full=True) from None
            raise

    async def find(self, file_id: str, since: float) -> str | None:
        name = _display_name(file_id)
        query = {"filter": f'display_name="{name}"'}
        while True:
            page = await self._api.json(_Page, "GET", self._jobs, params=query)
            found = next((job.name for job in page.batch_prediction_jobs if job.display_name == name), None)
            if found or not page.next_page_token:
                return found
            query["pageToken"] = page.next_page_token

    async def poll(self, job_id: str) -> Progress:
        job = await self._api.json(_Job, "GET", job_id)
        if (status := _ENDED.get(job.state)) is None:
            return Progress("running", validating=job.state == "JOB_STATE_PENDING")
        # However it ended, the lines that had run are written and billed.
        objects = await self._bucket.starting_with(job.output_config.gcs_destination.output_uri_prefix)
        files = tuple(uri for uri in objects if not uri.endswith("/"))
        never_ran = status == "failed" and not files and not int(job.completion_stats.successful_count)
        code, message = job.error.code, self._api.redact(job.error.message)
        bad_input = never_ran and code == _INVALID_ARGUMENT
        if code not in _ABOUT_THE_JOB and not bad_input:  # It may quote one caller's line, and all of them are told.
            message = f"The job's record in Vertex AI has the reason (code {code})."
        queue_full = never_ran and code == _RESOURCE_EXHAUSTED
        return Progress(status, files, message, queue_full=queue_full, bad_input=bad_input)

    async def results(self, file_id: str) -> AsyncIterator[tuple[str, Result]]:
        async for line in self._bucket.lines(lines.ResultLine, file_id):
            if call_id := line.call_id():
                yield call_id, self._api.without_secrets(line.result())

    async def cancel(self, job_id: str) -> None:
        await self._api.send("POST", f"{job_id}:cancel", json={})

    async def delete(self, file_id: str) -> None:
        await self._bucket.delete(file_id)

    async def aclose(self) -> None:
        await self._api.aclose()
        await self._bucket.aclose()


def endpoint(location: str) -> str:
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"


def _display_name(folder: str) -> str:
    return folder.rstrip("/").rpartition("/")[2]
