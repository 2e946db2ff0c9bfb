"""Each provider's own SDK runs a job on the stand-in for it, and cancels another."""

import asyncio
import json
from contextlib import closing

import anthropic
import pytest
from google import genai
from google.cloud import storage
from google.genai import types
from google.oauth2.service_account import Credentials

from llmgate.testing import serve
from tests.support import HELLO, anthropic_client, openai_client

from .message_batches import MessageBatches
from .scripted import Simulating
from .stand_in import KEY, jsonl
from .vertex import BUCKET, LOCATION, PROJECT, Vertex, VertexOpenModels, key_file


def openai_line(model):
    return {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions"} | {
        "body": {"model": model, "messages": HELLO}
    }


async def test_openai():
    provider = Simulating()
    async with serve(provider.app, lifespan="off") as hosted, openai_client(hosted.url, KEY) as sdk:
        file = await sdk.files.create(file=("in.jsonl", jsonl([openai_line("theirs")])), purpose="batch")
        fields = {"input_file_id": file.id, "endpoint": "/v1/chat/completions", "completion_window": "24h"}
        job, other = [await sdk.batches.create(**fields) for _ in range(2)]
        assert (await sdk.batches.cancel(other.id)).status == "cancelling"
        assert [listed.id async for listed in sdk.batches.list(limit=1)] == [other.id, job.id]
        job = await sdk.batches.retrieve(job.id)
        result = (await sdk.files.content(job.output_file_id)).json()
        assert (job.status, result["response"]["body"]["choices"][0]["message"]["content"]) == ("completed", "Hello")
        for file_id in (file.id, job.output_file_id):
            await sdk.files.delete(file_id)
        assert provider.files == {}


async def test_anthropic():
    provider = MessageBatches()
    provider.held = True
    async with serve(provider.app, lifespan="off") as hosted, anthropic_client(hosted.url, KEY) as sdk:
        batches, good = sdk.messages.batches, {"model": provider.model, "max_tokens": 9, "messages": HELLO}
        requests = [{"custom_id": "good", "params": good}, {"custom_id": "bad", "params": good | {"max_tokens": -1}}]
        job, other = [await batches.create(requests=requests) for _ in range(2)]
        assert (await batches.cancel(other.id)).processing_status == "canceling"
        assert [listed.id async for listed in batches.list(limit=1)] == [other.id, job.id]
        with pytest.raises(anthropic.BadRequestError):
            await batches.delete(job.id)
        provider.held = False
        results = {line.custom_id: line.result async for line in await batches.results(job.id)}
        assert results["good"].message.content[0].text == "Hello"
        assert results["bad"].error.error.type == "invalid_request_error"
        assert (await batches.retrieve(other.id)).request_counts.canceled == 2
        for ended in (job, other):
            await batches.delete(ended.id)
        assert provider.files == {}


@pytest.mark.parametrize("stand_in", [Vertex, VertexOpenModels])
async def test_google(stand_in, tmp_path):
    def run(url):
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        own = {
            "project": PROJECT,
            "credentials": Credentials.from_service_account_file(key_file(url, tmp_path), scopes=scopes),
        }
        http = types.HttpOptions(base_url=url, api_version="v1")
        files = storage.Client(**own, client_options={"api_endpoint": url})
        with closing(files), genai.Client(vertexai=True, location=LOCATION, http_options=http, **own) as sdk:
            files.bucket(BUCKET).blob("in/a.jsonl").upload_from_string(jsonl([line]))
            fields = {"model": provider.model, "src": f"gs://{BUCKET}/in/a.jsonl"}
            config = {"dest": f"gs://{BUCKET}/out"}
            job, *others = [sdk.batches.create(**fields, config=config | {"display_name": name}) for name in "abc"]
            sdk.batches.cancel(name=others[0].name)
            assert sdk.batches.get(name=others[0].name).state == types.JobState.JOB_STATE_CANCELLED
            assert len(list(sdk.batches.list())) == 3
            assert [found.name for found in sdk.batches.list(config={"filter": 'display_name="a"'})] == [job.name]
            assert sdk.batches.get(name=job.name).state == types.JobState.JOB_STATE_SUCCEEDED
            content = b"".join(blob.download_as_bytes() for blob in files.list_blobs(BUCKET, prefix="out/"))
            for blob in list(files.list_blobs(BUCKET)):
                blob.delete()
        return json.loads(content.splitlines()[0])["response"]

    provider, gemini = stand_in(), stand_in is Vertex
    request = {"contents": [types.UserContent("Hello").model_dump(by_alias=True, exclude_none=True)]}
    line = {"request": request} if gemini else openai_line(provider.model)
    async with serve(provider.app, lifespan="off") as hosted:
        response = await asyncio.to_thread(run, hosted.url)
    text = types.GenerateContentResponse(**response).text if gemini else response["choices"][0]["message"]["content"]
    assert (text, provider.files) == ("Hello", {})
