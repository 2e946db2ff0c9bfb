import asyncio
import json

import openai
import pytest

from llmgate import Gateway, hookimpl
from llmgate.builtin.limits import RateLimits
from llmgate.testing import Answer, Refusal, SimulatedServer, check_plugin, rig, until
from tests.support import HELLO, SSE_HEAD, chunked, chunks_of, hang_up, off, openai_client, raw_rig

KEYS = {"use": "auth", "keys": [{"name": name, "key": name} for name in ("web", "bot", "ops")]}


def limits(**options):
    return {"use": "limits", **options}


def key(name):
    return {"x-api-key": name}


async def statuses(test, count, name="web", **fields):
    return [(await test.chat(headers=key(name), **fields)).status_code for _ in range(count)]


async def test_the_sdk_sees_a_429_with_openais_headers_and_the_backend_sees_nothing():
    async with rig(plugins=[limits(calls_per_minute=2, tokens_per_day=10_000)]) as test, openai_client(test.url) as sdk:
        first = await test.chat()
        await test.chat()
        with pytest.raises(openai.RateLimitError, match="2 calls per minute") as refused:
            await sdk.chat.completions.create(model="sim", messages=HELLO, stream=True)
    headers = refused.value.response.headers
    assert (first.headers["x-ratelimit-remaining-requests"], len(test.servers[0].requests)) == ("1", 2)
    assert 0 < int(headers["retry-after"]) <= 60
    assert [headers[f"x-ratelimit-{part}-requests"] for part in ("limit", "remaining")] == ["2", "0"]
    assert headers["x-ratelimit-remaining-tokens"] == str(10_000 - 2 * first.json()["usage"]["total_tokens"])
    assert headers["x-ratelimit-reset-tokens"].startswith(("24h0m", "23h59m"))


async def test_callers_and_models_have_their_own_caps():
    callers = {"bot": {"calls_per_minute": 1}, "ops": {"unlimited": True}}
    plugin = limits(calls_per_minute=3, models={"big*": {"calls_per_minute": 1}}, callers=callers)
    names = {"use": "prefix", "aliases": {"other-name": "big-1"}}
    async with rig(SimulatedServer(["sim", "big-1"]), plugins=[KEYS, names, plugin]) as test:
        assert await statuses(test, 2, model="big-1") == [200, 429]
        assert await statuses(test, 1, model="other-name") == [429]
        assert await statuses(test, 3) == [200, 200, 429]
        assert await statuses(test, 2, "bot") == [200, 429]
        assert await statuses(test, 5, "ops", model="big-1") == [200] * 5


async def test_calls_at_once_are_freed_on_every_way_out():
    server = SimulatedServer()
    server.script(Answer(hold=asyncio.Event()), Refusal(400))
    async with rig(server, plugins=[limits(calls_at_once=1)]) as test:
        held = asyncio.create_task(test.chat())
        await until(lambda: server.active)
        assert (await test.chat()).status_code == 429
        await hang_up(held)
        await until(lambda: len(test.records) == 2)
        assert await statuses(test, 3) == [400, 200, 200]


async def test_ballots_and_choices_are_reserved_and_then_settled_on_real_usage():
    release = asyncio.Event()
    servers = [SimulatedServer(kind="vllm", answer=Answer(hold=release)) for _ in range(3)]
    plugins = [limits(tokens_per_day=10_000), {"use": "vote", "models": {"sim": 3}, "wait": "all"}]
    async with rig(*servers, plugins=plugins) as test:
        voting = asyncio.create_task(test.chat(n=2, max_tokens=1000))
        await until(lambda: all(server.active for server in servers))
        refused = await test.chat(n=2, max_tokens=1000)
        assert refused.status_code == 429
        assert 3500 < int(refused.headers["x-ratelimit-remaining-tokens"]) < 4000
        release.set()
        spent = (await voting).json()["usage"]["total_tokens"]
        too_much = await test.chat(max_tokens=50_000)
        assert int(too_much.headers["x-ratelimit-remaining-tokens"]) == 10_000 - spent


async def test_a_call_larger_than_the_limit_runs_alone_in_an_empty_window():
    async with rig(plugins=[limits(tokens_per_minute=100)]) as test:
        assert await statuses(test, 2, max_tokens=5000) == [200, 429]


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
async def test_asking_for_usage_does_not_change_what_the_client_sees(options):
    async def like_openai(wire):
        _, body = await wire.request()
        asked = (json.loads(body).get("stream_options") or {}).get("include_usage")
        null = b',"usage":null' if asked else b""
        events = [b'{"choices":[{"index":0,"delta":{"content":"\\"usage\\""},"finish_reason":"stop"}]%b}' % null]
        events += [b'{"choices":[],"usage":{"prompt_tokens":70,"completion_tokens":7}}'] if asked else []
        stream = b"".join(b"data: %b\n\n" % event for event in [*events, b"[DONE]"])
        await wire.send(SSE_HEAD.replace(b"\r\n\r\n", b"\r\nconnection: close\r\n\r\n"), chunked(stream), chunked(b""))

    seen = []
    for plugins in ([], [limits(tokens_per_minute=1000)]):
        async with raw_rig(like_openai, plugins=[*off("health"), *plugins]) as test:
            seen.append((await test.chat(stream=True, stream_options=options)).content)
            await until(lambda: test.records)
    assert seen[0] == seen[1] and chunks_of(seen[0])
    assert test.records[0].usage.prompt_tokens == 70
    assert test.records[0].usage.estimated is False


@pytest.mark.parametrize(
    ("kind", "path", "given", "most", "sent"),
    [
        ("vllm", "/v1/chat/completions", {}, None, {"max_tokens": 50}),
        ("vllm", "/v1/chat/completions", {"max_tokens": 9}, 9, {"max_tokens": 9}),
        ("openai", "/v1/chat/completions", {"max_completion_tokens": 99}, 99, {"max_completion_tokens": 50}),
        (
            "ollama",
            "/v1/chat/completions",
            {"max_completion_tokens": 9},
            9,
            {"max_tokens": 9, "max_completion_tokens": 9},
        ),
        (
            "llama.cpp",
            "/v1/chat/completions",
            {"max_tokens": 9, "n_predict": -1},
            None,
            {"max_tokens": 9, "n_predict": 50},
        ),
        ("vllm", "/v1/responses", {"max_output_tokens": "many"}, None, {"max_output_tokens": 50}),
        ("vllm", "/v1/chat/completions", {"max_tokens": 5.0}, 5, {"max_tokens": 5}),
        ("vllm", "/v1/chat/completions", {"max_tokens": "5"}, 5, {"max_tokens": 5}),
        ("vllm", "/v1/chat/completions", {"max_tokens": "500"}, 500, {"max_tokens": 50}),
        ("ollama", "/api/chat", {"options": {"seed": 1}}, None, {"options": {"seed": 1, "num_predict": 50}}),
    ],
)
async def test_a_cap_on_output_is_put_where_the_server_reads_it(kind, path, given, most, sent):
    class Cap:
        @hookimpl
        def attempt(self, call, call_next):
            assert call.generates is True
            assert call.max_tokens == most
            assert call.estimate(7).completion_tokens == (most or 7)
            assert set(call.max_tokens_fields) >= sent.keys() - {"options"}
            return call_next(call.with_max_tokens(50))

    async with rig(SimulatedServer(kind=kind), plugins=[Cap()]) as test:
        assert (await test.client.post(path, json={"model": "sim", "messages": HELLO, **given})).status_code == 200
    assert test.servers[0].requests[0].json == {"model": "sim", "messages": HELLO, **sent}


async def test_it_keeps_the_contract_and_warns_of_a_caller_with_no_key():
    await check_plugin(RateLimits(calls_at_once=100, tokens_per_day=10**9))
    gateway = Gateway(plugins=[KEYS, limits(callers={"wbe": {"calls_at_once": 1}})])
    assert await gateway.check() == ["limits: no key is named 'wbe'."]


@pytest.mark.parametrize(
    ("kind", "path", "body"), [("ollama", "/api/generate", {"model": "big"}), ("llama.cpp", "/completion", {})]
)
async def test_a_models_cap_holds_under_its_other_name_and_under_none(kind, path, body):
    plugin = limits(models={"big:latest": {"calls_per_minute": 1}})
    async with rig(SimulatedServer(["big:latest"], kind=kind), plugins=[plugin]) as test:
        assert [(await test.client.post(path, json=body)).status_code for _ in range(2)] == [200, 429]


async def test_a_limit_on_a_models_short_name_holds_for_its_listed_one():
    plugin = limits(models={"big": {"calls_per_minute": 1}})
    async with rig(SimulatedServer(["big:latest"], kind="ollama"), plugins=[plugin]) as test:
        assert await statuses(test, 2, model="big:latest") == [200, 429]


async def test_a_fallbacks_tokens_are_charged_to_the_model_that_served():
    plugins = [limits(models={"big": {"tokens_per_day": 300}}), {"use": "failover", "fallbacks": {"sim": ["big"]}}]
    async with rig(SimulatedServer(answer=Refusal(500)), SimulatedServer(["big"]), plugins=plugins) as test:
        assert [(await test.chat("word " * 200)).status_code for _ in range(2)] == [200, 500]
        refused, used = await test.chat(model="big"), test.records[0].usage
        assert refused.status_code == 429
        assert f"{used.prompt_tokens + used.completion_tokens} are in use" in refused.text


async def test_an_image_is_not_reserved_by_its_bytes_and_two_listings_count_apart():
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{'AAAA' * 100_000}"}}
    plugins = [limits(name=name, tokens_per_day=10_000, calls_per_minute=3) for name in "ab"]
    async with rig(plugins=plugins) as test:
        assert await statuses(test, 4, messages=[{"role": "user", "content": [image]}]) == [200, 200, 200, 429]


@pytest.mark.parametrize("cap", [{"calls_per_minute": 1}, {"tokens_per_day": 300}])
@pytest.mark.parametrize("fields", [{}, {"redundancy": 2, "max_tokens": 140}])
async def test_a_fallback_must_pass_its_own_caps_once_for_a_call(cap, fields):
    servers = (
        SimulatedServer(answer=Refusal(500)),
        SimulatedServer(["paid"], answer="word " * 60),
        SimulatedServer(["free"]),
    )
    failover = {"use": "failover", "retries": 0, "fallbacks": {"sim": ["paid", "free"]}}
    async with rig(*servers, plugins=[{"use": "limits", "models": {"paid": cap}}, failover, "vote"]) as test:
        assert [(await test.chat(**fields)).json()["model"] for _ in range(2)] == ["paid", "free"]
        assert len(servers[1].requests) == fields.get("redundancy", 1)


async def test_a_fallbacks_calls_at_once_are_freed_when_the_call_ends():
    servers = SimulatedServer(answer=Refusal(500)), SimulatedServer(["paid"])
    failover = {"use": "failover", "retries": 0, "fallbacks": {"sim": ["paid"]}}
    async with rig(*servers, plugins=[{"use": "limits", "models": {"paid": {"calls_at_once": 1}}}, failover]) as test:
        assert [(await test.chat()).status_code for _ in range(3)] == [200] * 3


async def test_a_fallback_at_its_cap_is_a_429_even_if_the_first_model_is_gone():
    plugins = [limits(models={"sim": {"calls_per_minute": 1}}), {"use": "failover", "fallbacks": {"gone": ["sim"]}}]
    async with rig(plugins=plugins) as test:
        served, refused = [await test.chat(model="gone") for _ in range(2)]
        assert served.status_code == 200
        assert refused.status_code == 429
        assert "retry-after" in refused.headers


async def test_a_fallback_at_its_cap_does_not_hide_that_a_server_died_under_the_call():
    servers = SimulatedServer(answer=Answer(after=0, fault="die")), SimulatedServer(["paid"])
    plugins = [limits(models={"paid": {"calls_per_minute": 1}}), {"use": "failover", "fallbacks": {"sim": ["paid"]}}]
    async with rig(*servers, plugins=plugins) as test:
        assert [(await test.chat(model=model)).status_code for model in ("paid", "sim")] == [200, 502]
