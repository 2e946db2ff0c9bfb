"""Routes, limits and errors."""

import asyncio
import gzip
import json
import tracemalloc
import zlib

import anthropic
import ollama
import openai
import pytest

from llmgate import hookimpl
from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, chat_body, rig, until
from tests.support import HELLO, anthropic_client, off, openai_client

CHAT = "/v1/chat/completions"
LIMITED = {"use": "auth", "keys": [{"name": "web", "key": "k", "models": ["sim"]}]}


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        *(("vllm", f"{v1}/{tail}") for v1 in ("", "/v1") for tail in ("chat/completions", "completions", "embeddings")),
        *(
            ("vllm", f"/v1/{tail}")
            for tail in ("rerank", "responses", "messages", "audio/speech", "images/generations")
        ),
        *(("llama.cpp", path) for path in ("/completion", "/infill")),
        *(("ollama", f"/api/{tail}") for tail in ("chat", "generate", "embed")),
    ],
)
async def test_each_route_goes_in_its_own_dialect_to_a_backend_that_has_it(kind, path):
    other = SimulatedServer(
        kind="ollama" if kind != "ollama" else "vllm", models=["sim" if kind != "vllm" else "other"]
    )
    async with rig(other, SimulatedServer(kind=kind), plugins=off("translate") if kind == "ollama" else []) as test:
        reply = await test.client.post(f"{path}?x=1", json=chat_body(input="a"))
        assert (reply.status_code, reply.headers["x-llmgate-backend"]) == (200, "b")
        received = test.servers[1].requests[0]
        assert (received.path.removeprefix("/v1"), received.query) == (path.removeprefix("/v1"), "x=1")
        assert test.records[0].usage.prompt_tokens > 0


async def test_the_routes_setting_overrides_the_kind():
    async with rig((SimulatedServer(), {"routes": ["embeddings"]})) as test:
        assert (await test.client.post("/v1/embeddings", json={"model": "sim", "input": "a"})).status_code == 200
        reply = await test.chat()
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "route_not_found")


async def test_the_sdks_work_plain_and_streamed():
    async with (
        rig(SimulatedServer(kind="ollama")) as test,
        openai_client(test.url) as gpt,
        anthropic_client(test.url) as claude,
    ):
        assert [model.id async for model in gpt.models.list()] == ["sim"]
        assert [model.id async for model in claude.models.list()] == ["sim"]
        assert (await gpt.responses.create(model="sim", input="Hi")).output_text == DEFAULT_ANSWER
        async with claude.messages.stream(model="sim", messages=HELLO, max_tokens=99) as stream:
            assert await stream.get_final_text() == DEFAULT_ANSWER
        async with ollama.AsyncClient(test.url) as native:
            assert (
                "".join([part.message.content async for part in await native.chat("sim", HELLO, stream=True)])
                == DEFAULT_ANSWER
            )
        await until(lambda: len(test.records) == 3)
        assert [(r.usage.completion_tokens, r.usage.estimated) for r in test.records] == [(9, False)] * 3


@pytest.mark.parametrize("fault", ["die", "stop", "error"])
async def test_each_sdk_raises_for_a_stream_that_breaks(fault):
    async def broken():
        return rig(SimulatedServer(kind="ollama", answer=Answer(after=2, fault=fault)))

    async with await broken() as test, anthropic_client(test.url) as claude:
        with pytest.raises(anthropic.APIStatusError, match="Backend 'a'"):
            async with claude.messages.stream(model="sim", messages=HELLO, max_tokens=99) as stream:
                await stream.get_final_text()
    async with await broken() as test, openai_client(test.url) as gpt:
        with pytest.raises(openai.APIError, match="Backend 'a'"):
            async with gpt.responses.stream(model="sim", input="Hi") as stream:
                await stream.get_final_response()
    async with await broken() as test, ollama.AsyncClient(test.url) as native:
        with pytest.raises(ollama.ResponseError, match="Backend 'a'"):
            [part async for part in await native.chat("sim", HELLO, stream=True)]


async def test_a_transcription_keeps_every_part_and_changes_only_its_model():
    async with rig(SimulatedServer(kind="vllm"), plugins=[{"use": "prefix", "rules": [{"match": "local/"}]}]) as test:
        fields = {"timestamp_granularities[]": ["word", "segment"], "model": "local/sim"}
        request = test.client.build_request(
            "POST", "/audio/transcriptions", data=fields, files={"file": bytes(range(256))}
        )
        sent = request.read()
        assert (await test.client.send(request)).status_code == 200
        assert test.servers[0].requests[0].body == sent.replace(b"local/sim", b"sim")


async def test_a_forms_prompt_is_text_even_if_it_looks_like_a_list():
    class Trim:
        @hookimpl
        def rewrite(self, call):
            return call.with_fields(prompt=call.get("prompt").strip())

    async with rig(SimulatedServer(kind="vllm"), plugins=[Trim()]) as test:
        fields = {"model": "sim", "prompt": " [[Music]] Hello "}
        reply = await test.client.post("/v1/audio/transcriptions", data=fields, files={"file": b"sound"})
        assert reply.status_code == 200
        assert b"\r\n[[Music]] Hello\r\n" in test.servers[0].requests[0].body


async def test_models_health_and_readiness():
    async with rig(SimulatedServer(["org/x:Q4"]), SimulatedServer(["/models/y.gguf"])) as test:

        async def ids(path):
            return [model["id"] for model in (await test.client.get(path)).json()["data"]]

        for name in await ids("/v1/models"):
            assert (await test.client.get(f"/v1/models/{name}")).json()["id"] == name
        assert "Did you mean 'org/x:Q4'" in (await test.client.get("/v1/models/org/x:Q5")).text

        await test.sockets[0].kill()
        await test.chat(model="org/x:Q4")
        assert await ids("/models") == ["org/x:Q4", "/models/y.gguf"]
        assert await ids("/v1/models/available") == ["/models/y.gguf"]
        down = await test.chat(model="org/x:Q4")
        assert (down.status_code, down.headers["retry-after"]) == (503, "1")
        assert (await test.client.get("/ready")).status_code == 200

        await test.sockets[1].kill()
        await test.chat(model="/models/y.gguf")
        assert [(await test.client.get(p)).status_code for p in ("/ready", "/health", "/v1/health")] == [503, 200, 200]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "it is empty"),
        (b"{'model': 1}", 400, "not valid JSON"),
        (b'{"model":"sim","temperature":NaN}', 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"{}", 400, "must name a `model`"),
        (b'{"model":["sim"]}', 400, "must be a string"),
        (b'{"model":"sim","stream":"yes"}', 400, "true or false"),
        (b'{"model":"sim","n":0}', 400, "positive integer"),
        (b'{"model":"sim","n":1e999}', 400, "out of range"),
        (b'{"model":"sim","n":129}', 400, "limits.choices"),
        (b'{"model":"sim","n_cmpl":129}', 400, "limits.choices"),
        (b'{"model":"sim","n":4,"n_cmpl":1}', 400, "`n` and `n_cmpl` differ"),
        (b'{"model":"sim","Model":"other"}', 400, "only once"),
        (b'{"model":"sim","a":' + b"[" * 200 + b"]" * 200 + b"}", 400, "limits.nesting"),
        (b'{"model":"sim","a":' + b"[" * 100_000, 400, "limits.nesting"),
        (b'{"model":"sin"}', 404, "Did you mean 'sim'?"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_body_is_refused_with_its_cause(body, status, cause):
    async with rig() as test:
        reply = await test.client.post(CHAT, content=body)
        assert reply.status_code == status
        assert cause in reply.json()["error"]["message"]
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
        assert reply.headers["x-request-id"] == test.records[0].id
        assert not test.servers[0].requests


async def test_errors_are_in_the_routes_dialect():
    async with rig(SimulatedServer(kind="ollama")) as test:
        assert (await test.client.post("/v1/messages", json={"model": "x"})).json()["error"][
            "type"
        ] == "not_found_error"
        assert "does not exist" in (await test.client.post("/api/chat", json={"model": "x"})).json()["error"]
        assert "Did you mean '/v1/chat/completions'" in (await test.client.post("/v1/chat/completion")).text
        wrong = await test.client.get(CHAT)
        assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
        assert (await test.client.post("/v1/models")).json()["error"]["message"] == "Method Not Allowed"


async def test_what_is_not_json_where_json_is_due_is_415():
    async with rig(SimulatedServer(kind="vllm")) as test:
        assert (await test.client.post(CHAT, files={"model": b"sim"})).status_code == 415
        assert (await test.client.post("/v1/audio/transcriptions", json={"model": "sim"})).status_code == 415
        assert (await test.client.post(CHAT, content=b"x", headers={"content-encoding": "br"})).status_code == 415


def bare_deflate(data):
    return zlib.compress(data)[2:-4]


TEXT = json.dumps(chat_body("café"), ensure_ascii=False)


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (TEXT.encode(), {"content-type": "application/x-www-form-urlencoded"}),
        (TEXT.encode("utf-8-sig"), {"content-type": "text/plain"}),
        (TEXT.encode("utf-16"), {}),
        (TEXT.encode("utf-32"), {"content-type": "application/json; charset=utf-8"}),
        (TEXT.encode("cp850"), {"content-type": "application/json; charset=IBM850"}),
        (gzip.compress(TEXT.encode()), {"content-encoding": "gzip"}),
        (zlib.compress(TEXT.encode()), {"content-encoding": "deflate"}),
        (bare_deflate(TEXT.encode()), {"content-encoding": "deflate"}),
    ],
    ids=range(8),
)
async def test_a_request_is_served_as_curl_powershell_or_a_compressing_client_sends_it(content, headers):
    async with rig() as test:
        assert (await test.client.post(CHAT, content=content, headers=headers)).status_code == 200
        received = test.servers[0].requests[0]
        assert (received.body, received.headers["content-type"]) == (TEXT.encode(), "application/json")
        assert "content-encoding" not in received.headers


@pytest.mark.parametrize(
    ("encoding", "content_type", "status"),
    [
        ("cp1251", "application/json", 400),
        ("cp1251", "application/json; charset=utf-8", 400),
        ("utf-8", "application/json; charset=us-ascii", 400),
        ("cp1251", "application/json; charset=klingon", 415),
        ("cp1251", "application/json; charset=hex", 415),
    ],
)
async def test_a_body_in_an_unstated_code_page_is_refused_and_not_guessed_at(encoding, content_type, status):
    content = json.dumps(chat_body("Привет"), ensure_ascii=False).encode(encoding)
    async with rig() as test:
        reply = await test.client.post(CHAT, content=content, headers={"content-type": content_type})
        assert reply.status_code == status
        assert "Use UTF-8." in reply.json()["error"]["message"]
        assert not test.servers[0].requests


async def test_a_lone_surrogate_is_served():
    async with rig() as test:
        await test.client.post(CHAT, content=json.dumps(chat_body("cut \ud83d")))
        assert test.servers[0].requests[0].json == chat_body("cut \ufffd")


async def test_a_body_past_the_limit_is_refused_before_it_is_sent():
    async with rig() as test:
        reader, writer = await asyncio.open_connection("127.0.0.1", test.client.base_url.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 67108865\r\n\r\n")
        answer = await reader.readuntil(b"}}")
        writer.close()
    assert answer.startswith(b"HTTP/1.1 413")
    assert b"limits.body_bytes" in answer


async def test_a_chunked_body_and_a_bomb_are_refused_in_bounded_memory():
    async def endless():
        for _ in range(200):
            yield bytes(100_000)

    packer = zlib.compressobj(wbits=31)
    bomb = b"".join(packer.compress(bytes(1_000_000)) for _ in range(200)) + packer.flush()
    async with rig(limits={"body_bytes": 1_000_000}) as test:
        tracemalloc.start()
        replies = [
            await test.client.post(CHAT, content=endless()),
            await test.client.post(CHAT, content=bomb, headers={"content-encoding": "gzip"}),
        ]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert [reply.status_code for reply in replies] == [413, 413]
    for reply in replies:
        assert "limits.body_bytes" in reply.text
    assert peak < 10_000_000


async def test_a_large_body_is_served_whole():
    async with rig() as test:
        assert (await test.chat("x" * 5_000_000)).status_code == 200
        assert test.servers[0].requests[0].json == chat_body("x" * 5_000_000)


async def test_pass_through_needs_no_slot_and_takes_turns():
    hold = asyncio.Event()
    servers = [SimulatedServer(slots=1, answer=Answer(hold=hold)) for _ in range(2)]
    async with rig(*servers) as test:
        busy = asyncio.gather(test.chat("one"), test.chat("two"))
        await until(lambda: all(server.active for server in servers))
        replies = [await test.client.post("/tokenize", json={"content": "a b"}) for _ in range(2)]
        assert {reply.headers["x-llmgate-backend"] for reply in replies} == {"a", "b"}
        await test.sockets[1].kill()
        for _ in range(2):
            assert (await test.client.post("/v1/tokenize", json={"content": "a b"})).json()["count"] == 2
        assert (await test.client.post("/models/unload", json={})).status_code in (404, 405)
        assert (await test.client.request("DELETE", "/api/delete", json={"model": "sim"})).status_code == 404
        hold.set()
        await busy


@pytest.mark.parametrize(
    "path",
    [
        "//v1/chat/completions/",
        "/x/../v1/./chat/completions",
        "/V1/Chat/Completions",
        "/v1/chat%2Fcompletions",
        "/v1/v1/chat/completions",
    ],
)
async def test_no_spelling_of_a_gated_path_passes_through(path):
    async with rig(passthrough=["*"]) as test:
        body = json.dumps(chat_body()).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", test.client.base_url.port)
        writer.write(b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (path.encode(), len(body), body))
        assert (await reader.readline()).startswith(b"HTTP/1.1 200")
        writer.close()
        assert test.records[0].path == test.servers[0].requests[0].path == CHAT


async def test_pass_through_obeys_allowed_models():
    async with rig(SimulatedServer(["sim", "secret"]), plugins=[LIMITED], passthrough=["*"]) as test:
        test.client.headers["x-api-key"] = "k"
        assert (await test.client.post("/tokenize", json={"model": "sim"})).status_code == 200
        assert (await test.client.post("/tokenize", json={"model": "secret"})).status_code == 403
        assert (await test.client.get("/props?model=secret")).status_code == 403
        assert (await test.client.post("/tokenize", json={})).status_code == 403
        assert (await test.client.post("/tokenize?model=sim", json={"model": "secret"})).status_code == 400
        assert (await test.client.post("/v1/chat/completions%3Bx", json={"model": "sim"})).status_code == 404
        assert len(test.servers[0].requests) == 1


async def test_only_listed_headers_reach_a_backend():
    secret = "the-clients-key"
    headers = dict.fromkeys(["x-api-key", "api-key", "cookie", "x-host-login", "x-conversation-id"], secret)
    headers |= {"authorization": f"Bearer {secret}", "traceparent": "00-1-2-01", "anthropic-beta": "b", "x-team": "t"}
    backend = {"api_key": "backend-key", "headers": {"X-Title": "ours"}, "query": {"api-version": "1"}}
    async with rig((SimulatedServer(api_key="backend-key"), backend), forward_headers=["X-Team"]) as test:
        assert (
            await test.client.post(f"{CHAT}?api-version=2&a=b", json=chat_body(), headers=headers)
        ).status_code == 200
        received = test.servers[0].requests[0]
    assert secret not in repr(received)
    assert received.query == "a=b&api-version=1"
    wanted = {"traceparent": "00-1-2-01", "anthropic-beta": "b", "x-team": "t", "x-title": "ours"}
    assert wanted.items() <= received.headers.items()


async def test_a_backends_key_reaches_no_client_and_no_log(caplog):
    caplog.set_level("DEBUG", "llmgate")
    server = SimulatedServer(api_key="backend-key")
    async with rig((server, {"api_key": "backend-key"})) as test:
        server.script(Refusal(400, "bad request from backend-key about my-private-prompt"))
        replies = [await test.chat("my-private-prompt")]
        server.api_key = "rotated"
        replies.append(await test.chat())
        assert [reply.status_code for reply in replies] == [400, 502]
    assert (
        "backend-key"
        not in f"{[reply.text for reply in replies]}{caplog.text}{test.records}{test.gateway.pool.get('a')}"
    )
    assert "my-private-prompt" not in f"{caplog.text}{test.records}"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"origin": "http://gateway.test:9", "host": "gateway.test"}, 403),
        ({"origin": "http://gateway.test", "host": "gateway.test"}, 200),
        ({"origin": "https://public.example", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "https://chat.example"}, 200),
    ],
)
async def test_a_page_on_a_foreign_origin_is_refused(headers, status):
    async with rig(origins=["https://chat.example/"]) as test:
        reply = await test.chat(headers=headers)
        assert (reply.status_code, len(test.servers[0].requests)) == (status, status == 200)
        assert ("access-control-allow-origin" in reply.headers) == (headers.get("origin") == "https://chat.example")


async def test_a_listed_origin_passes_its_preflight_with_no_key():
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    async with rig(plugins=[LIMITED], origins=["https://chat.example"]) as test:
        reply = await test.client.options(CHAT, headers=asked | {"origin": "https://chat.example"})
        assert (reply.status_code, reply.headers["access-control-allow-headers"]) == (200, "authorization")
        assert (await test.client.options(CHAT, headers=asked | {"origin": "https://evil.example"})).status_code == 403


async def test_a_hint_is_given_only_for_a_misspelled_or_shortened_name():
    meant = {"/v1/chat": "/v1/chat/completions", "/admin/backend": "/admin/backends", "/v1/mdoels": "/v1/models"}
    async with rig(SimulatedServer(["llama3.1:8b", "gpt-oss-20b"])) as test:
        for path, known in meant.items():
            assert f"Did you mean '{known}'?" in (await test.client.get(path)).text
        for path in ("/admin/keys", "/api/push", "/api/create", "/v1/batches", "/v1/moderations", "/v1/audio/voices"):
            assert f"There is no route '{path}'.\"" in (await test.client.get(path)).text
        assert "Did you mean 'llama3.1:8b'?" in (await test.chat(model="llama3")).text
        assert "Did you mean" not in (await test.chat(model="gpt-4o")).text
