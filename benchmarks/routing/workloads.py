"""Seeded workloads, and the simulated pool that each runs on."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from llmgate.testing import SimulatedServer

SLOTS = 4
PREFILL_RATE = 4000
DECODE_RATE = 120

Ask = Callable[[dict[str, Any]], Awaitable[tuple[float, str]]]
"""Streams a chat, and returns the seconds to its first token, and its text."""


@dataclass(frozen=True)
class Workload:
    """Sizes are in tokens."""

    system: int = 200
    turns: int = 6
    question: int = 300
    answer: int = 100
    think_seconds: float = 1
    long_answer_share: float = 0
    speeds: tuple[float, ...] = (1, 1, 1, 1)
    host_cache: int = 100_000

    def calls_a_second(self, load: float) -> float:
        """Load is the share of slot time that the calls need, if every cache that could hit does."""
        history = 0 if self.host_cache else (self.turns - 1) / 2 * (self.question + self.answer)
        answer = self.answer * (1 + 9 * self.long_answer_share)
        return load * SLOTS * sum(self.speeds) / ((self.question + history) / PREFILL_RATE + answer / DECODE_RATE)

    def servers(self) -> list[SimulatedServer]:
        return [
            SimulatedServer(
                slots=SLOTS,
                prefill_rate=PREFILL_RATE * speed,
                decode_rate=DECODE_RATE * speed,
                tokens_per_event=10_000,  # Few events, so that LiteLLM is not short of CPU.
                host_cache_tokens=self.host_cache,
                answer=lambda request: words(
                    random.Random(request["messages"][-1]["content"][:60]), request["max_tokens"]
                ),
            )
            for speed in self.speeds
        ]


WORKLOADS = {
    "conversations": Workload(),
    "one-shot prompts": Workload(system=0, turns=1, question=500),
    "one hot prefix": Workload(system=3000, turns=2, question=100),
    "a few long answers": Workload(long_answer_share=0.03, answer=80),
    "unequal servers": Workload(speeds=(1.6, 1.2, 0.7, 0.5)),
    "caches too small": Workload(host_cache=0, turns=4, question=200, think_seconds=3),
}


@dataclass
class Outcome:
    first_token: list[float] = field(default_factory=list)
    """For the calls sent after the first quarter, while the pool fills."""
    ideal_tokens: int = 0
    failures: int = 0


def words(source: random.Random, count: int) -> str:
    return " ".join(f"w{number}" for number in source.choices(range(100, 1000), k=count))


async def drive(workload: Workload, load: float, seed: int, seconds: float, ask: Ask) -> Outcome:
    """Conversations start at random times. Each waits for its answer, thinks, and asks again, until time is up."""
    arrivals, began = random.Random(seed), monotonic()
    system = [{"role": "system", "content": words(arrivals, workload.system)}] if workload.system else []
    outcome = Outcome(ideal_tokens=len(workload.speeds) * (workload.system + 1) * len(system))

    async def converse(start: float, source: random.Random) -> None:
        await asyncio.sleep(start)
        messages = list(system)
        for _ in range(workload.turns):
            if (sent := monotonic() - began) > seconds:
                return
            question = round(workload.question * source.uniform(0.5, 1.5))
            length = round(
                workload.answer * source.uniform(0.3, 1.7) * (10 if source.random() < workload.long_answer_share else 1)
            )
            messages.append({"role": "user", "content": words(source, question)})
            try:
                first_token, text = await ask(
                    {"model": "sim", "stream": True, "max_tokens": length, "messages": messages}
                )
            except ConnectionError:
                outcome.failures += 1
                return
            outcome.ideal_tokens += question + 1
            if sent > seconds / 4:
                outcome.first_token.append(first_token)
            messages.append({"role": "assistant", "content": text})
            await asyncio.sleep(
                min(source.expovariate(1 / workload.think_seconds), max(began + seconds - monotonic(), 0) + 0.01)
            )

    async with asyncio.TaskGroup() as conversations:
        start = 0.0
        while (start := start + arrivals.expovariate(workload.calls_a_second(load) / workload.turns)) < seconds:
            conversations.create_task(converse(start, random.Random(arrivals.random())))
    return outcome
