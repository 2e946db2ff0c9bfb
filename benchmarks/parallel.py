"""How long a vote and a fan-out take on simulated servers."""

import asyncio
import statistics
import time
from typing import Any

from llmgate.testing import Answer, Rig, SimulatedServer, rig

ROUNDS = 5
BALLOT_SECONDS = (0.2, 0.5, 1.5)
CHOICES = 16


async def timed(test: Rig, **fields: Any) -> float:
    began = time.monotonic()
    (await test.chat(f"Question {began}", **fields)).raise_for_status()
    return time.monotonic() - began


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


async def main() -> None:
    def ballot(seconds: float) -> SimulatedServer:
        return SimulatedServer(answer=Answer(delay=seconds))

    def pool(size: int) -> list[SimulatedServer]:
        return [SimulatedServer(slots=2, decode_rate=100, answer=" ".join(["word"] * 30)) for _ in range(size)]

    async with rig(*map(ballot, BALLOT_SECONDS), plugins=["vote"]) as voting, rig(ballot(BALLOT_SECONDS[1])) as alone:
        ratios = [await timed(voting, redundancy=3) / await timed(alone) for _ in range(ROUNDS)]
    print(f"A vote of three, against its second-fastest server alone: {spread(ratios)} times as long")
    async with rig(*pool(1)) as one, rig(*pool(4)) as four:
        ratios = [await timed(one, n=CHOICES) / await timed(four, n=CHOICES) for _ in range(ROUNDS)]
    print(f"n = {CHOICES} over four servers, against one: {spread(ratios)} times as fast")


if __name__ == "__main__":
    asyncio.run(main())
