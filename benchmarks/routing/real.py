"""Eight six-turn conversations on four real one-slot llama-servers, judged by the servers' own counters."""

import argparse
import asyncio
import json
import random
import time

from benchmarks.llama import counters, running_llamas
from benchmarks.processes import fetch
from benchmarks.routers import AUTHORIZATION, ROUTERS, router
from benchmarks.routing.lane import asker
from llmgate.testing import loopback_client

SERVERS, CONVERSATIONS, TURNS = 4, 8, 6
SYSTEM = {
    "role": "system",
    "content": "You are a careful assistant. Answer briefly, in plain words, and say so if you do not know.",
}
TOPICS = [
    "river",
    "engine",
    "garden",
    "winter",
    "market",
    "letter",
    "bridge",
    "music",
    "harbor",
    "forest",
    "window",
    "paper",
    "silver",
    "island",
]
Messages = list[dict[str, str]]


async def converse(url: str, seed: int) -> list[list[Messages]]:
    """Returns each conversation's prompts."""

    async def conversation(source: random.Random) -> list[Messages]:
        prompts, messages = [], [SYSTEM]
        for _ in range(TURNS):
            messages = [*messages, {"role": "user", "content": f"{' '.join(source.choices(TOPICS, k=50))}. Say more."}]
            prompts.append(messages)
            _, text = await ask(
                {"model": "smol", "stream": True, "max_tokens": 12, "temperature": 0, "messages": messages}
            )
            messages = [*messages, {"role": "assistant", "content": text}]
            await asyncio.sleep(source.uniform(0, 0.5))
        return prompts

    async with loopback_client(url, timeout=600) as client:
        ask = asker(client)
        return await asyncio.gather(*(conversation(random.Random(f"{seed}-{n}")) for n in range(CONVERSATIONS)))


def ideal_tokens(url: str, conversations: list[list[Messages]]) -> int:
    """Each conversation once, less what the model itself wrote; the system prompt once on each server."""

    def count(text: str) -> int:
        return len(json.loads(fetch(f"{url}/tokenize", json.dumps({"content": text}).encode()) or b"")["tokens"])

    def rendered(messages: Messages) -> str:
        return str(
            json.loads(fetch(f"{url}/apply-template", json.dumps({"messages": messages}).encode()) or b"")["prompt"]
        )

    first = rendered(conversations[0][0])
    system = count(first[: first.index(conversations[0][0][1]["content"])])
    total = SERVERS * system
    for prompts in conversations:
        written = sum(count(message["content"]) for message in prompts[-1] if message["role"] == "assistant")
        total += count(rendered(prompts[-1])) - system - written
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Router | Prompt tokens | Against the ideal | Busiest server, against an even share | Seconds |")
    print("|---|---|---|---|---|")
    for name in options.routers:
        with (
            running_llamas(SERVERS, "-np", "1", "-c", "2048") as servers,
            router(name, [server.url for server in servers], "smol", smart=True) as process,
        ):
            process.wait_for("/v1/models", headers=AUTHORIZATION)
            began = time.monotonic()
            conversations = asyncio.run(converse(process.url, options.seed))
            seconds = time.monotonic() - began
            computed = [counters(server)["prompt_tokens_total"] for server in servers]
            ideal = ideal_tokens(servers[0].url, conversations)
        ratios = f"{sum(computed) / ideal:.2f} | {max(computed) / (ideal / SERVERS):.2f}"
        print(f"| {name} | {sum(computed):,.0f} | {ratios} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
