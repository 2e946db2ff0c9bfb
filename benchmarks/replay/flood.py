"""A short chat behind a flood of long prompts on one real server: sent directly, and then through llmgate."""

import argparse
import asyncio
import random
import time
from typing import Any

import httpx

from benchmarks.replay.figures import Figures, table
from benchmarks.replay.real import words
from llmgate import Gateway
from llmgate.testing import loopback_client, serve

_CALLERS = [{"name": name, "key": f"benchmark-key-of-{name}"} for name in ("flood", "chat")]


async def measure(url: str, given: argparse.Namespace, flood_headers: dict[str, str], chat_key: str) -> Figures:
    async def ask(text: str, headers: dict[str, str], **fields: Any) -> float:
        body = {"model": given.model, "messages": [{"role": "user", "content": text}], "ignore_eos": True, **fields}
        began = time.monotonic()
        (await client.post("/v1/chat/completions", json=body, headers=headers)).raise_for_status()
        return time.monotonic() - began

    async def chat() -> float:
        await asyncio.sleep(given.after)
        return await ask("Hello!", {"authorization": f"Bearer {chat_key}"}, max_tokens=given.chat_tokens)

    run, headers = random.getrandbits(64), {"authorization": f"Bearer {_CALLERS[0]['key']}", **flood_headers}
    async with loopback_client(url, timeout=httpx.Timeout(900)) as client:
        texts = [words(run, given.words, number) for number in range(given.calls)]
        flood = (ask(text, headers, max_tokens=4, stream=given.stream) for text in texts)
        chat_seconds, *others = await asyncio.gather(chat(), *flood)
    return {"The chat, s": chat_seconds, "The flood, s": max(others), "Their ratio": chat_seconds / max(others)}


async def compare(given: argparse.Namespace) -> dict[str, Figures]:
    rows = {"Directly": await measure(given.url, given, {}, _CALLERS[1]["key"])}
    floods = {"in the background": ({"x-llmgate-priority": "background"}, 0), "from another caller": ({}, 1)}
    for name, (headers, caller) in floods.items():
        # A new gateway each time, which has yet to learn the server's speed.
        gateway = Gateway([given.url], [{"use": "auth", "keys": _CALLERS}, {"use": "log", "enabled": False}])
        async with serve(gateway) as front:
            rows[f"Through llmgate, {name}"] = await measure(front.url, given, headers, _CALLERS[caller]["key"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay.flood", description=__doc__)
    parser.add_argument("url", help="a vLLM or SGLang server that needs no key, without /v1")
    parser.add_argument("--model", required=True)
    parser.add_argument("--calls", type=int, default=30)
    parser.add_argument("--words", type=int, default=1000, help="in each of the flood's prompts")
    parser.add_argument("--after", type=float, default=2, help="the seconds from the flood to the chat")
    parser.add_argument("--chat-tokens", type=int, default=10)
    parser.add_argument("--stream", action="store_true", help="stream the flood's answers")
    print(table("The flood is sent", asyncio.run(compare(parser.parse_args()))))


if __name__ == "__main__":
    main()
