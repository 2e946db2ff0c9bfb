import asyncio

import pytest

from llmgate.pacing import Pacer


@pytest.mark.parametrize(("gap", "order"), [(0.0001, "aaabcbcbc"), (0.1, "aaabbbccc")])
async def test_only_calls_that_arrive_together_wait_for_each_other(gap, order):
    pacer, steps = Pacer(), []

    async def call(name, keep_step):
        for _ in range(3):
            steps.append(name)
            await keep_step()

    await asyncio.gather(*(call(name, pacer.arrive(1 + number * gap)) for number, name in enumerate("abc")))
    assert "".join(steps) == order
