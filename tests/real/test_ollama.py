"""Ollama's own command and the official SDKs, through the gateway, to a real Ollama."""

import asyncio
import base64
import itertools
from array import array

import anthropic
import openai
import pytest

from llmgate import State
from llmgate.testing import loopback_client, until
from tests.support import HELLO, anthropic_client, fronting, openai_client

QUICK_PROBES = {"use": "health", "interval": 0.2}


def words(count):
    return [{"role": "user", "content": "word " * count}]


def vector(embedding):
    return list(array("f", base64.b64decode(embedding))) if isinstance(embedding, str) else embedding


def names(table):
    return {line.split()[0] for line in table.splitlines()[1:]}


async def test_its_command_lists_shows_runs_and_stops(ollama):
    async with fronting(ollama.url) as test:

        def cli(*arguments):
            return asyncio.to_thread(ollama.cli, test.url, *arguments)

        assert names(await cli("list")) == {f"{name}:latest" for name in ("short", "polite", "long", "qwen3", "embed")}
        assert await cli("show", "short") == ollama.cli(ollama.url, "show", "short")
        assert await cli("run", "short", "Hello") == ollama.cli(ollama.url, "run", "short", "Hello") != ""
        assert names(await cli("ps")) == names(ollama.cli(ollama.url, "ps")) != set()
        await cli("stop", "short")
        while names(await cli("ps")):
            await asyncio.sleep(0.05)
        assert {record.outcome for record in test.records} == {"ok"}


async def test_every_dialect_is_counted_as_ollama_counts_it(ollama):
    async with fronting(ollama.url) as test, openai_client(test.url) as gpt, anthropic_client(test.url) as claude:
        assert (await gpt.models.retrieve("short")).id.startswith("short")
        greedy = {"model": "short", "extra_body": {"temperature": 0}}
        plain = await gpt.chat.completions.create(messages=HELLO, max_tokens=4, **greedy)
        text = plain.choices[0].message.content
        chunks = await gpt.chat.completions.create(messages=HELLO, max_tokens=4, stream=True, **greedy)
        assert "".join([chunk.choices[0].delta.content async for chunk in chunks]) == text != ""
        assert (await gpt.responses.create(input="Hello", max_output_tokens=4, **greedy)).output_text == text
        async with claude.messages.stream(messages=HELLO, max_tokens=4, **greedy) as stream:
            assert await stream.get_final_text() == text
        await test.client.post("/api/chat", json={"model": "short", "messages": HELLO, "options": {"num_predict": 4}})
        await until(lambda: len(test.records) == 5)
        counts = {(r.usage.prompt_tokens, r.usage.completion_tokens, r.usage.estimated) for r in test.records}
        assert counts == {(plain.usage.prompt_tokens, 4, False)}


async def test_concurrent_calls_swap_models_once_and_two_modelfiles_of_one_gguf_need_no_swap(ollama):
    async with fronting(ollama.url) as test:
        replies = await asyncio.gather(*(test.chat(model=m, max_tokens=3) for m in ("short", "long", "polite") * 3))
        await until(lambda: len(test.records) == 9)
    assert [(reply.status_code, reply.json()["model"]) for reply in replies[:3]] == [
        (200, model) for model in ("short", "long", "polite")
    ]
    assert {(record.outcome, len(record.attempts)) for record in test.records} == {("ok", 1)}
    assert len(list(itertools.groupby(record.model.startswith("long") for record in test.records))) == 2


async def test_each_model_has_its_own_context_and_no_prompt_is_cut(ollama):
    async with fronting(ollama.url) as test, openai_client(test.url) as gpt, anthropic_client(test.url) as claude:
        with pytest.raises(openai.BadRequestError, match="context length of 512"):
            await gpt.chat.completions.create(model="short", messages=words(3000), max_tokens=1)
        with pytest.raises(openai.BadRequestError, match="context length of 512"):
            await gpt.responses.create(model="short", input=[*words(300), *words(300), *HELLO], max_output_tokens=1)
        with pytest.raises(anthropic.BadRequestError, match="too long"):
            await claude.messages.create(model="short", messages=words(3000), max_tokens=1)
        # By its size in bytes this one would not fit.
        fitting = [{"role": "user", "content": "international " * 300}]
        assert (
            await gpt.chat.completions.create(model="short", messages=fitting, max_tokens=1)
        ).usage.prompt_tokens > 300


async def test_an_overflow_goes_to_its_fallback_whole(ollama):
    async with fronting(ollama.url, plugins=[{"use": "failover", "fallbacks": {"short": ["long"]}}]) as test:
        answer = (await test.chat(model="short", messages=words(550), max_tokens=1)).json()
    assert (test.records[0].model.split(":")[0], answer["usage"]["prompt_tokens"] > 550) == ("long", True)


async def test_a_history_that_it_would_ignore_is_replayed(ollama):
    async with fronting(ollama.url) as test, openai_client(test.url) as gpt:
        asked = {"model": "short", "max_output_tokens": 4, "temperature": 0}
        first = await gpt.responses.create(input="Hello", **asked)
        second = await gpt.responses.create(input="And?", previous_response_id=first.id, **asked)
        history = [*HELLO, {"role": "assistant", "content": first.output_text}, {"role": "user", "content": "And?"}]
        whole = await gpt.responses.create(input=history, **asked)
        with pytest.raises(openai.BadRequestError, match="not found"):
            await gpt.responses.create(input="And?", previous_response_id="resp_unknown", **asked)
    assert (second.output_text, second.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)


@pytest.mark.parametrize("encoding", ["float", "base64"])
async def test_an_embedding_is_of_the_whole_input_or_is_refused(ollama, encoding):
    # By its size in bytes the second would not fit in 128 tokens.
    fitting, too_long = ["Hello", "international " * 100], ["Hello", "word " * 300]
    asked = {"model": "embed", "encoding_format": encoding}
    async with fronting(ollama.url) as test, openai_client(test.url) as gpt, openai_client(ollama.url) as direct:
        assert (await direct.embeddings.create(input=too_long, **asked)).usage.prompt_tokens < 300
        with pytest.raises(openai.BadRequestError, match="context length"):
            await gpt.embeddings.create(input=too_long, **asked)
        ours, theirs = [await sdk.embeddings.create(input=fitting, **asked) for sdk in (gpt, direct)]
    assert test.records[0].code == "context_length_exceeded"
    assert (ours.model, ours.usage) == (theirs.model, theirs.usage)
    assert ours.usage.prompt_tokens > 100
    for one, other in zip(ours.data, theirs.data, strict=True):
        assert (one.index, type(one.embedding)) == (other.index, str if encoding == "base64" else list)
        assert vector(one.embedding) == pytest.approx(vector(other.embedding), abs=1e-6)


async def test_a_tool_choice_of_none_offers_no_tools(ollama):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    weather = {"name": "weather", "parameters": schema}
    chat = {"messages": HELLO, "max_tokens": 1, "tools": [{"type": "function", "function": weather}]}
    responses = {"input": "Hello", "max_output_tokens": 1, "tools": [{"type": "function", **weather}]}
    messages = {"messages": HELLO, "max_tokens": 1, "tools": [{"name": "weather", "input_schema": schema}]}

    async def prompt_tokens(client, path, body):
        usage = (await client.post(path, json={"model": "qwen3", **body})).raise_for_status().json()["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)

    async with fronting(ollama.url) as test, loopback_client(ollama.url) as direct:
        bare = await prompt_tokens(direct, "/v1/chat/completions", chat | {"tools": []})
        assert await prompt_tokens(direct, "/v1/chat/completions", chat | {"tool_choice": "none"}) > bare
        for path, body, none in [
            ("/v1/chat/completions", chat, "none"),
            ("/v1/responses", responses, "none"),
            ("/v1/messages", messages, {"type": "none"}),
        ]:
            assert await prompt_tokens(test.client, path, body) > bare
            assert await prompt_tokens(test.client, path, body | {"tool_choice": none}) == bare


async def test_its_models_stay_listed_while_it_is_off_and_it_serves_again_after_a_restart(ollama):
    async with fronting(ollama.url, plugins=[QUICK_PROBES]) as test:
        (backend,) = test.gateway.pool
        ollama.kill()
        try:
            await until(lambda: backend.state is State.DOWN)
            assert "short:latest" in names(await asyncio.to_thread(ollama.cli, test.url, "list"))
        finally:
            await ollama.restart()
        await until(lambda: backend.live, 30)
        assert (await test.chat(model="short", max_tokens=2)).json()["usage"]["completion_tokens"] == 2
