"""The official SDKs, through the gateway, to real llama-server processes."""

import asyncio
import contextlib
import itertools
import re
from collections import Counter

import openai
import pytest

from benchmarks.llama import ALTERED_MODEL, MODEL, counters, llama_server_path
from benchmarks.processes import ROOT, Process, free_port, running
from benchmarks.routers import nginx_config
from llmgate import State
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, chat_body, loopback_client, rig, until
from tests.support import HELLO, anthropic_client, fronting, off, openai_client, read_until

GREEDY = {"model": "smol", "temperature": 0}
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@contextlib.asynccontextmanager
async def before(servers, plugins=()):
    async with fronting(*(server.url for server in servers), plugins=plugins) as test, openai_client(test.url) as sdk:
        yield test, sdk


async def streamed_text(sdk, **fields):
    chunks = await sdk.chat.completions.create(stream=True, **GREEDY | fields)
    return "".join([choice.delta.content or "" async for chunk in chunks for choice in chunk.choices])


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of the completions route.
async def test_every_dialect(pair, llama):
    with llama(1, "--embeddings", "--pooling", "mean", "-c", "512", alias="embed") as embedders:
        async with before([*pair, *embedders]) as (test, gpt), anthropic_client(test.url) as claude:
            assert [(b.kind, b.slots, b.context) for b in test.gateway.pool][:2] == [("llama.cpp", 2, 2048)] * 2
            assert [model.id async for model in gpt.models.list()] == ["smol", "embed"]

            plain = await gpt.chat.completions.create(messages=HELLO, max_tokens=5, **GREEDY)
            text = plain.choices[0].message.content
            assert text.startswith("Hello")
            assert await streamed_text(gpt, messages=HELLO, max_tokens=5) == text
            assert (await claude.messages.create(model="smol", messages=HELLO, max_tokens=5)).content[0].text
            async with claude.messages.stream(model="smol", messages=HELLO, max_tokens=5) as stream:
                assert await stream.get_final_text()
            assert (await gpt.responses.create(input="Hello", max_output_tokens=5, **GREEDY)).output_text == text
            events = await gpt.responses.create(input="Hello", max_output_tokens=5, stream=True, **GREEDY)
            assert "".join([e.delta async for e in events if e.type == "response.output_text.delta"]) == text
            await until(lambda: len(test.records) == 6)
            assert {(r.outcome, r.usage.prompt_tokens, r.usage.estimated) for r in test.records} == {
                ("ok", plain.usage.prompt_tokens, False)
            }

            assert (await gpt.completions.create(prompt="One, two,", max_tokens=2, **GREEDY)).choices[0].text
            assert [
                len(item.embedding) for item in (await gpt.embeddings.create(model="embed", input=["a", "b"])).data
            ] == [576] * 2
            assert (
                await claude.messages.count_tokens(model="smol", messages=HELLO)
            ).input_tokens == plain.usage.prompt_tokens
            with pytest.raises(openai.BadRequestError, match="exceeds the available context"):
                await gpt.chat.completions.create(messages=[{"role": "user", "content": "word " * 3000}], **GREEDY)
            assert len(test.records[-1].attempts) == 1


async def test_replies_show_the_name_that_the_operator_gave(pair):
    async with fronting({"url": pair[0].url, "models": ["ours"]}) as test, openai_client(test.url) as sdk:
        asked = {"model": "ours", "messages": HELLO, "max_tokens": 3}
        assert (await sdk.chat.completions.create(**asked)).model == "ours"
        assert {chunk.model async for chunk in await sdk.chat.completions.create(**asked, stream=True)} == {"ours"}


async def test_twenty_calls_at_once_never_overfill_a_server(pair):
    async with before(pair) as (test, sdk):
        prompts = [[{"role": "user", "content": f"Count from {number}."}] for number in range(20)]
        calls = asyncio.gather(*(streamed_text(sdk, messages=prompt, max_tokens=8) for prompt in prompts))
        held = set()
        while not calls.done():
            for server in pair:
                own = await asyncio.to_thread(counters, server)
                held.add(own["requests_processing"] + own["requests_deferred"])
        assert all(await calls)
        assert max(held) == 2
        assert Counter(record.backend for record in test.records).keys() == {"backend-1", "backend-2"}


async def test_eight_choices_over_two_servers_of_two_slots(pair):
    asked = {
        "model": "smol",
        "messages": [{"role": "user", "content": "Invent a name."}],
        "n": 8,
        "seed": 1,
        "temperature": 1.5,
        "stop": [".", ",", "\n", " the"],
    }
    async with before(pair) as (test, sdk):
        async with sdk.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            final = await stream.get_final_completion()
        assert [choice.index for choice in final.choices] == list(range(8))
        assert len({choice.message.content for choice in final.choices}) > 4

        made = sum(counters(server)["tokens_predicted_total"] for server in pair)
        plain = await sdk.chat.completions.create(**asked)
        assert (
            plain.usage.completion_tokens == sum(counters(server)["tokens_predicted_total"] for server in pair) - made
        )
        assert (len(plain.choices), plain.usage.prompt_tokens) == (8, final.usage.prompt_tokens)
        assert len({attempt.backend for attempt in test.records[0].attempts}) == 2


async def test_a_server_with_other_weights_is_outvoted_and_named(pair, llama):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with llama(1, "-np", "1", "-c", "512", model=ALTERED_MODEL) as impostors:
        async with before([*impostors, *pair], [{"use": "vote", "wait": "all"}]) as (test, sdk):
            create = sdk.chat.completions.with_raw_response.create
            # As the docs advise: honest servers round differently if they have different prefixes cached.
            extra = {"redundancy": 3, "cache_prompt": False}
            reply = await create(messages=question, max_tokens=12, extra_body=extra, **GREEDY)
    assert reply.headers["x-llmgate-vote"] == "2/3"
    assert "Paris" in reply.parse().choices[0].message.content
    assert test.records[0].notes["vote"]["dissenters"] == ["backend-1"]


async def test_kill_9_under_load_loses_nothing_and_the_server_returns(llama):
    with llama(2, "-np", "2", "-c", "2048") as servers:
        async with before(servers, ["resume"]) as (test, sdk):
            victim, seen = test.gateway.pool.get("backend-1"), Counter()

            async def stream(number):
                asked = {"messages": STORY, "max_tokens": 40, "stream_options": {"include_usage": True}}
                chunks = []
                async for chunk in await sdk.chat.completions.create(stream=True, **asked, **GREEDY):
                    chunks.append(chunk)
                    seen[number] += 1
                return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices), chunks[-1].usage

            streams = asyncio.gather(*map(stream, range(6)))
            await until(lambda: len(seen) == 4 and min(seen.values()) > 5, timeout=60)
            plain = asyncio.gather(
                *(sdk.chat.completions.create(messages=HELLO, max_tokens=4, **GREEDY) for _ in range(4))
            )
            servers[0].kill()
            answers = await streams
            assert all(reply.choices[0].message.content for reply in await plain)
            assert {(usage.prompt_tokens, usage.completion_tokens) for _, usage in answers} == {
                (answers[0][1].prompt_tokens, 40)
            }
            # Batching changes rounding and so, in time, the story. Nothing may be said twice at the seam.
            assert all(text.count(text[:20]) == 1 and len(text) > 100 for text, _ in answers)
            assert (sum("resumed_on" in record.notes for record in test.records), victim.evictions) == (2, 1)

            servers[0].start()
            await asyncio.to_thread(servers[0].wait_for, "/health")
            await until(lambda: victim.state is State.READY, timeout=5)
            await asyncio.gather(*(streamed_text(sdk, messages=HELLO, max_tokens=4) for _ in range(4)))
            assert "backend-1" in {record.backend for record in test.records[-4:]}


async def test_a_plain_call_on_a_killed_server_is_served_by_the_other(pair, llama):
    with llama(1, "-np", "1", "-c", "512") as doomed:
        async with before([*doomed, pair[0]]) as (test, sdk):
            call = asyncio.create_task(sdk.chat.completions.create(messages=STORY, max_tokens=40, **GREEDY))
            while not (await asyncio.to_thread(counters, doomed[0]))["requests_processing"]:
                assert not call.done()
            doomed[0].kill()
            assert (await call).usage.completion_tokens == 40
            assert [attempt.failure for attempt in test.records[0].attempts] == ["died", None]


async def test_heartbeats_carry_a_silent_answer_through_nginx(nginx, tmp_path):
    async def chat(url):
        async with openai_client(url) as sdk:
            return await streamed_text(sdk, model="sim", messages=HELLO)

    async def responses(url):
        async with openai_client(url) as sdk, sdk.responses.stream(model="sim", input="Hello") as stream:
            return (await stream.get_final_response()).output_text

    async def messages(url):
        async with (
            anthropic_client(url) as sdk,
            sdk.messages.stream(model="sim", messages=HELLO, max_tokens=99) as stream,
        ):
            return await stream.get_final_text()

    async def through_nginx(name, plugins):
        async with rig(SimulatedServer(kind="vllm", answer=Answer(delay=10)), plugins=plugins) as test:
            (folder := tmp_path / name).mkdir()
            # With nginx's default buffering, which the gateway must turn off by a header.
            config = nginx_config(folder, port := free_port(), [test.url], read_timeout=2).replace(
                "proxy_buffering off;", ""
            )
            (folder / "nginx.conf").write_text(config)
            with running(Process(["nginx", "-e", "stderr", "-c", folder / "nginx.conf"], port)) as proxy:
                await asyncio.to_thread(proxy.wait_for, "/health")
                return await asyncio.gather(
                    *(ask(proxy.url) for ask in (chat, responses, messages)), return_exceptions=True
                )

    on, without = await asyncio.gather(
        through_nginx("on", [{"use": "heartbeat", "interval": 1}]), through_nginx("off", off("heartbeat"))
    )
    assert on == [DEFAULT_ANSWER] * 3
    assert [error.status_code for error in without] == [504] * 3


async def test_router_mode_swaps_models_without_losing_a_call(llama, tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.gguf").symlink_to(MODEL)
    flags = ["--models-dir", tmp_path, "--models-max", "1", "-np", "2", "-c", "1024", "-t", "1", "--offline"]
    command = [llama_server_path(), *flags, "--host", "127.0.0.1", "--port", port := free_port()]
    with running(Process(command, port, env={"LLAMA_CACHE": str(tmp_path / "empty")})) as router:
        router.wait_for("/health")
        async with before([router]) as (test, sdk):
            (backend,) = test.gateway.pool
            assert (list(backend.models), backend.max_models, backend.loaded) == (["one", "two"], 1, frozenset())
            calls = [streamed_text(sdk, model=model, messages=STORY, max_tokens=10) for model in ("one", "two") * 3]
            assert all(await asyncio.gather(*calls))
            await until(lambda: len(test.records) == 6)
    assert {(record.outcome, len(record.attempts), record.usage.completion_tokens) for record in test.records} == {
        ("ok", 1, 10)
    }
    assert len([model for model, _ in itertools.groupby(record.model for record in test.records)]) == 2


async def test_the_nginx_recipe_serves_streams_and_the_status_page(nginx, tmp_path):
    recipe = re.search(r"(?s)```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text())[1]
    server, port = SimulatedServer(answer=Answer(after=1, hold=(release := asyncio.Event()))), free_port()
    async with rig(server) as test, loopback_client(f"http://127.0.0.1:{port}/llm") as client:
        location = recipe.replace("http://127.0.0.1:4000", test.url)
        (tmp_path / "conf").write_text(
            nginx_config(tmp_path, port, [test.url]).replace("location / ", f"{location} location / ")
        )
        with running(Process(["nginx", "-e", "stderr", "-c", tmp_path / "conf"], port)) as process:
            await asyncio.to_thread(process.wait_for, "/llm/ready")
            async with client.stream("POST", "/v1/chat/completions", json=chat_body(stream=True)) as reply:
                await read_until(lines := reply.aiter_lines(), "This")
                release.set()
                await read_until(lines, "[DONE]")
            assert (await client.get("/admin/status", headers={"origin": process.url})).json()["backends"]


async def test_the_nginx_recipe_does_not_make_its_clients_local(nginx, tmp_path):
    recipe, port = re.search(r"(?s)```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text())[1], free_port()
    async with rig(open=None) as test, loopback_client(f"http://127.0.0.1:{port}/llm") as client:
        location = recipe.replace("http://127.0.0.1:4000", test.url)
        (tmp_path / "conf").write_text(
            nginx_config(tmp_path, port, [test.url]).replace("location / ", f"{location} location / ")
        )
        with running(Process(["nginx", "-e", "stderr", "-c", tmp_path / "conf"], port)) as process:
            await asyncio.to_thread(process.wait_for, "/llm/ready")
            assert (await client.get("/admin/backends")).json()["error"]["code"] == "not_open"
        assert (await test.client.get("/admin/backends")).status_code == 200
