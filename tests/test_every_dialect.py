"""Votes, `resume` and limits work whatever the client speaks."""

import pytest

from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, rig
from tests.dialects import ERRORS, PATHS, ask, request

pytestmark = pytest.mark.parametrize("dialect", PATHS)
CHAT_ONLY = {"kind": "openai", "routes": ["chat"]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("calls", [[], [("f", {"a": 1, "b": 2})]])
async def test_native_and_translated_ballots_outvote_a_third(dialect, stream, calls):
    reordered = [(name, dict(reversed(arguments.items()))) for name, arguments in calls]
    wrong = SimulatedServer(kind="ollama", answer=Answer("Paris.", [("f", {"a": 2})]) if calls else "Lyon.")
    native = SimulatedServer(kind="ollama", answer=Answer("Paris.", calls))
    translated = SimulatedServer(answer=Answer("Paris.", reordered), **CHAT_ONLY)
    async with rig(wrong, native, translated, plugins=[{"use": "vote", "models": {"sim": 3}, "wait": "all"}]) as test:
        got = await ask(test.url, dialect, stream=stream)
        await test.idle()
    assert (got.text, got.calls, got.tokens) == ("Paris.", calls, 3)
    assert test.records[0].notes["vote"]["dissenters"] == ["a"]


@pytest.mark.parametrize("first", [{"kind": "ollama"}, CHAT_ONLY], ids=["native", "translated"])
@pytest.mark.parametrize("second", ["llama.cpp", "vllm"])
@pytest.mark.parametrize(("cap", "words"), [(100, 9), (6, 6), (4, 4)])
async def test_a_broken_stream_is_resumed_as_one(dialect, first, second, cap, words):
    dying = SimulatedServer(answer=Answer(after=4, fault="die"), **first)
    async with rig(dying, (SimulatedServer(kind=second), {"overflow_after": 9}), plugins=["resume"]) as test:
        got = await ask(test.url, dialect, stream=True, cap=cap)
        await test.idle()
    assert (got.text, got.tokens) == (" ".join(DEFAULT_ANSWER.split()[:words]), words)
    assert (test.records[0].outcome, test.records[0].attempts[-1 if cap == 4 else -2].failure) == ("ok", "died")


async def test_a_stream_that_has_reasoned_is_not_resumed(dialect):
    dying = SimulatedServer(answer=Answer(reasoning="Hm.", after=2, fault="die"), **CHAT_ONLY)
    async with rig(dying, (SimulatedServer(), {"overflow_after": 9}), plugins=["resume"]) as test:
        with pytest.raises(ERRORS, match="closed before"):
            await ask(test.url, dialect, stream=True)
        assert not test.servers[1].requests


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["llama.cpp", "anthropic"])
async def test_limits_count_the_tokens_that_the_backend_reports(dialect, stream, kind):
    backend = SimulatedServer(kind=kind), {"kind": kind, "routes": ["chat" if kind == "llama.cpp" else "messages"]}
    async with rig(backend, plugins=[{"use": "limits", "tokens_per_day": 1000, "calls_per_minute": 2}]) as test:
        first = await test.client.post(PATHS[dialect], json=request(dialect, stream=stream))
        second = await test.client.post(PATHS[dialect], json=request(dialect, stream=stream))
        usage, left = test.records[0].usage, [int(r.headers["x-ratelimit-remaining-tokens"]) for r in (first, second)]
        assert (usage.completion_tokens, usage.estimated) == (9, False)
        assert left[0] - left[1] == usage.prompt_tokens + usage.completion_tokens
        with pytest.raises(ERRORS, match="calls per minute"):
            await ask(test.url, dialect, stream=stream)
