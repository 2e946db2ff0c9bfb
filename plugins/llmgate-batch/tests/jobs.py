"""Helpers for the tests of `batches`."""

import asyncio
import contextlib
import json

from llmgate.testing import SimulatedServer, chat_body, rig
from tests.support import openai_client

CHAT = "/v1/chat/completions"
FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")


def request(custom_id, text=None, **fields):
    body = chat_body(text or f"question-{custom_id}", **fields)
    return {"custom_id": str(custom_id), "method": "POST", "url": CHAT, "body": body}


def jsonl(requests):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in requests).encode()


def numbered(count, **fields):
    return jsonl(request(number, **fields) for number in range(count))


def echo(**options):
    return SimulatedServer(answer=lambda body: body["messages"][-1]["content"], **options)


def auth(*names):
    return {"use": "auth", "keys": [{"name": name, "key": f"key-of-{name}"} for name in names]}


@contextlib.asynccontextmanager
async def batching(folder, *servers, plugins=(), key="none", **options):
    listed = [*plugins, {"use": "batches", "min_free_bytes": 0, **options}]
    async with rig(*servers or [echo()], plugins=listed, directory=folder) as test, openai_client(test.url, key) as sdk:
        yield test, sdk


async def start(sdk, content, **options):
    file = await sdk.files.create(file=("requests.jsonl", content), purpose="batch")
    return await sdk.batches.create(input_file_id=file.id, **{"endpoint": CHAT, "completion_window": "24h"} | options)


async def reaches(sdk, batch, condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not condition(batch := await sdk.batches.retrieve(batch.id)):
            await asyncio.sleep(0.02)
    return batch


async def ended(sdk, batch, timeout=30):
    return await reaches(sdk, batch, lambda batch: batch.status in FINAL_STATUSES, timeout)


async def run(sdk, content, **options):
    return await ended(sdk, await start(sdk, content, **options))


async def lines_of(sdk, file_id):
    return [json.loads(line) for line in (await sdk.files.content(file_id)).text.splitlines()] if file_id else []


async def answers(sdk, batch):
    lines = await lines_of(sdk, batch.output_file_id)
    return [(line["custom_id"], line["response"]["body"]["choices"][0]["message"]["content"]) for line in lines]


def echoes(count):
    return [(str(number), f"question-{number}") for number in range(count)]


async def noted(gateway, words):
    async with asyncio.timeout(15):
        while not any(words in job["note"] for job in (await gateway.status())["batches"]["jobs"]):
            await asyncio.sleep(0.02)
