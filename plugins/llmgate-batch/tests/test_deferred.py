import asyncio
import logging

import pytest
from llmgate_batch import Deferred, Progress, Result

from llmgate import ConfigError, Gateway, cli
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, chat_body, check_plugin, rig, serve, until
from tests.support import HELLO, hang_up, openai_client, queue_reaches, read_until

from .scripted import (
    KEY,
    RULE,
    USAGE,
    Scripted,
    ask,
    cleaned_up,
    completion,
    deferred,
    deferring,
    gathered,
    response,
    said,
)


async def test_each_caller_gets_its_own_answer_from_one_job_for_each_model(tmp_path):
    provider = Scripted(statuses=("validating", "in_progress", "finalizing", "completed"))
    async with deferring(tmp_path, provider, window=60, max_calls=3) as test:
        asked = [(f"{model} {word}", model) for model in ("big", "sim") for word in ("one", "two\u2028lines", 'é\n"')]
        replies = await asyncio.gather(*(ask(test, text, model=f"batch/{model}") for text, model in asked))
        assert [(said(r), r.json()["model"]) for r in replies] == [(text, f"batch/{model}") for text, model in asked]
        assert sorted(lines[0]["body"]["model"] for lines in provider.lines.values()) == ["sim", "theirs"]
        assert (provider.asked["poll"], len(test.servers[0].requests)) == (8, 0)
        await cleaned_up(test, provider)
        assert {(r.backend, r.usage.prompt_tokens, r.usage.estimated) for r in test.records} == {("deferred", 5, False)}
    assert not list(tmp_path.glob("llmgate-deferred/job-*"))


async def test_a_job_is_closed_before_it_would_pass_max_bytes(tmp_path):
    async with deferring(tmp_path, provider := Scripted(), window=60, max_bytes=3000) as test:
        calls = []
        for count, letter in enumerate("ab", 1):
            calls.append(ask(test, letter * 1000))
            await gathered(test, count)
        last = ask(test, "c" * 1000)
        await asyncio.gather(*calls)
        assert provider.jobs == [["a" * 1000, "b" * 1000]]
        await hang_up(last)


async def test_a_streaming_caller_is_kept_alive_and_gets_tool_calls_and_usage(tmp_path):
    calls = [{"id": f"t{n}", "type": "function", "function": {"name": "f", "arguments": f"[{n}]"}} for n in range(2)]
    provider = Scripted(lambda body: response(completion({"content": "Wait.", "tool_calls": calls})))
    beats = {"use": "heartbeat", "models": {"batch/*": {"text": "batch pending", "interval": 0.02}}}
    settings = {"timeouts": {"first_byte": 0.01, "silence": 0.01}}
    async with (
        deferring(tmp_path, provider, plugins=[beats], settings=settings) as test,
        openai_client(test.url) as sdk,
    ):
        provider.held = True
        async with test.stream(model="batch/big") as reply:
            lines = reply.aiter_lines()
            for _ in range(5):
                await read_until(lines, ": batch pending")
            provider.held = False
            assert [line for line in await read_until(lines, "[DONE]") if '"usage"' in line] == []
        options = {"include_usage": True}
        async with sdk.chat.completions.stream(model="batch/big", messages=HELLO, stream_options=options) as stream:
            final = await stream.get_final_completion()
        [choice] = final.choices
        assert [(call.id, call.function.arguments) for call in choice.message.tool_calls] == [
            ("t0", "[0]"),
            ("t1", "[1]"),
        ]
        assert (choice.message.content, choice.finish_reason, final.usage.to_dict()) == ("Wait.", "tool_calls", USAGE)
        await until(lambda: len(test.records) == 2)
        assert [(r.usage.completion_tokens, r.usage.estimated) for r in test.records[1:]] == [(3, False)]


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of the completions route.
async def test_responses_completions_and_embeddings(tmp_path):
    text = {"type": "output_text", "text": "Hi.", "annotations": []}
    output = [
        {"type": "reasoning", "id": "r", "summary": []},
        {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [text]},
        {"type": "function_call", "id": "f", "call_id": "c", "name": "look", "arguments": '{"a":1}'},
    ]
    usage = {"input_tokens": 4, "output_tokens": 2, "total_tokens": 6}

    def answer(body):
        if "prompt" in body:
            return response({"object": "text_completion", "choices": [{"text": "three", "finish_reason": "stop"}]})
        if isinstance(body["input"], list):
            return response({"object": "list", "data": [{"index": 0, "embedding": [0.5]}]})
        return response({"id": "resp", "object": "response", "status": "completed", "output": output, "usage": usage})

    async with deferring(tmp_path, provider := Scripted(answer)) as test, openai_client(test.url) as sdk:
        async with sdk.responses.stream(model="batch/big", input="Hello") as stream:
            snapshots = [event.snapshot async for event in stream if event.type.endswith(".delta")]
            final = await stream.get_final_response()
        assert (snapshots, final.output_text, final.usage.output_tokens) == (["Hi.", '{"a":1}'], "Hi.", 2)
        chunks = await sdk.completions.create(model="batch/big", prompt="one two", stream=True)
        assert [chunk.choices[0].text async for chunk in chunks] == ["three"]
        assert (await sdk.embeddings.create(model="batch/big", input=["a"])).data[0].embedding == [0.5]
        assert [b["endpoint"] for b in provider.batches] == ["/v1/embeddings", "/v1/completions", "/v1/responses"]


async def test_a_vote_on_v1_request_asks_the_provider_for_the_route_that_its_ballots_use(tmp_path):
    def answer(body):
        choice = {"index": 0, "text": "Yes.", "finish_reason": "stop"}
        return response({"choices": [choice]} if "prompt" in body else completion({"content": "Yes."}))

    async with deferring(tmp_path, provider := Scripted(answer), plugins=["vote"], window=60, max_calls=3) as test:
        for body in ({"messages": HELLO}, {"prompt": "Well?"}):
            reply = await test.client.post("/v1/request", json={"model": "batch/big", **body})
            assert reply.headers["x-llmgate-vote"] == "3/3"
    assert [batch["endpoint"] for batch in provider.batches] == ["/v1/completions", "/v1/chat/completions"]


async def test_many_choices_stay_one_line(tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        assert len((await ask(test, n=5)).json()["choices"]) == 5
        assert [line["body"]["n"] for lines in provider.lines.values() for line in lines] == [5]


async def test_an_ordinary_call_never_goes_to_the_provider(tmp_path):
    server = SimulatedServer(slots=1)
    server.script(Answer(after=0, hold=(release := asyncio.Event())))
    europe = {"use": "prefix", "name": "eu", "rules": [{"match": "eu/", "tags": {"region": "eu"}}]}
    async with deferring(tmp_path, provider := Scripted(), server, plugins=[europe], tags={"region": "eu"}) as test:
        calls = [ask(test, model="sim") for _ in range(3)]
        await queue_reaches(test.gateway, 2)
        release.set()
        assert [said(reply) for reply in await asyncio.gather(*calls)] == [DEFAULT_ANSWER] * 3
        assert said(await ask(test, model="eu/sim")) == (403, "no_route")
        assert "only in batches" in (await ask(test, model="big")).json()["error"]["message"]
        assert (await test.client.post("/tokenize", json={"model": "batch/big", "content": "a"})).status_code == 404
        forged = {"x-llmgate-deferred": '["/v1/chat/completions", [], null]'}
        await test.sockets[0].kill()
        assert [(await ask(test, model="sim", headers=forged)).status_code for _ in range(2)] == [502, 503]
        assert not provider.asked


async def test_only_names_that_work_are_listed(tmp_path):
    async with deferring(tmp_path, Scripted()) as test:
        listed = [model["id"] for model in (await test.client.get("/v1/models")).json()["data"]]
        assert sorted(listed) == ["batch/big", "batch/sim", "sim"]


async def test_a_router_can_keep_a_caller_from_the_provider(tmp_path):
    keys = [{"name": region, "key": f"key-{region}", "tags": {"region": region}} for region in ("eu", "us")]
    plugins = [{"use": "auth", "keys": keys}, "region"]
    async with deferring(tmp_path, provider := Scripted(), plugins=plugins, tags={"region": "us"}) as test:
        replies = [
            await ask(test, region, headers={"authorization": f"Bearer key-{region}"}) for region in ("eu", "us")
        ]
        assert ([said(reply) for reply in replies], provider.jobs) == ([(403, "no_route"), "us"], [["us"]])


async def test_a_caller_who_leaves_early_is_dropped_from_the_job(provider, tmp_path):
    async with deferring(tmp_path, provider, window=60, max_calls=2) as test:
        leaver = ask(test, "leaver")
        await gathered(test, 1)
        await hang_up(leaver)
        await gathered(test, 0)
        assert [said(reply) for reply in await asyncio.gather(ask(test, "a"), ask(test, "a"))] == ["a", "a"]
        assert provider.jobs == [["a", "a"]]


async def test_no_job_is_made_if_all_leave_during_the_upload(tmp_path):
    async with deferring(tmp_path, provider := Scripted()) as test:
        provider.gates["upload"] = asyncio.Event()
        call = ask(test)
        await until(lambda: provider.files)
        await hang_up(call)
        await gathered(test, 0)
        provider.gates["upload"].set()
        await cleaned_up(test, provider)
        assert provider.batches == []


async def test_a_job_is_cancelled_once_its_last_caller_has_left(provider, tmp_path):
    async with deferring(tmp_path, provider, window=60, max_calls=2) as test:
        provider.held = True
        provider.faults["cancel"].append(503)
        first, second = ask(test), ask(test)
        await until(lambda: provider.batches)
        await hang_up(first)
        await gathered(test, 1)
        polls = provider.asked["poll"]
        await until(lambda: provider.asked["poll"] > polls + 1)
        assert provider.asked["cancel"] == 0
        await hang_up(second)
        await cleaned_up(test, provider)
        assert (provider.cancelled, provider.asked["cancel"]) == (provider.batches, 2)


async def test_a_stopping_gateway_cancels_the_jobs_that_nobody_waits_for(provider, tmp_path):
    async with deferring(tmp_path, provider, poll=60) as test:
        call = ask(test)
        await until(lambda: provider.batches)
        await test.gateway.drain(0.01)
        assert said(await call) == (503, "shutting_down")
        await test.gateway.stop()
        assert len(provider.cancelled) == 1


async def test_a_deadline_sends_a_call_to_an_ordinary_model_that_its_caller_may_use(provider, tmp_path):
    keys = [{"name": "any", "key": "key-any"}, {"name": "cheap", "key": "key-cheap", "models": ["batch/*"]}]
    options = {"deadline": 0.3, "fallbacks": {"big": "sim"}, "plugins": [{"use": "auth", "keys": keys}]}
    async with deferring(tmp_path, provider, **options) as test:
        provider.held = True
        cases = [("any", "batch/big"), ("cheap", "batch/big"), ("any", "batch/sim")]
        replies = await asyncio.gather(
            *(ask(test, model=model, headers={"authorization": f"Bearer key-{name}"}) for name, model in cases)
        )
        assert [said(reply) for reply in replies] == [DEFAULT_ANSWER, (504, "batch_deadline"), (504, "batch_deadline")]
        assert (replies[0].json()["model"], replies[0].headers["x-llmgate-backend"]) == ("sim", "a")
        await cleaned_up(test, provider)
        assert provider.cancelled == provider.batches
        await test.idle()


async def test_a_reload_replaces_the_backend_while_its_job_goes_on(tmp_path):
    def write(window, more=""):
        rule = '{ use = "prefix", rules = [{ match = "batch/", tags.tier = "batch" }] }'
        own = f'url = "{hosted.url}", api_key = "{KEY}", models = ["big"], poll = 0.01, window = {window}'
        config.write_text(f'open = true\nplugins = [{rule}, {{ use = "deferred", {own} }}, {more}]')

    async def call(text):
        async with gateway.submit("/v1/chat/completions", chat_body(text, model="batch/big")) as reply:
            return reply.json()["choices"][0]["message"]["content"]

    provider, config = Scripted(), tmp_path / "llmgate.toml"
    provider.held = True
    async with serve(provider.app, lifespan="off") as hosted:
        write(0.01)
        async with (gateway := Gateway.from_toml(config)).lifespan():
            before = asyncio.ensure_future(call("before"))
            await until(lambda: provider.batches)
            write(0.02, '{ use = "batches", store = "llmgate.toml/cannot" }')
            with pytest.raises(ConfigError, match="cannot be made"):
                await gateway.reload()
            between = asyncio.ensure_future(call("between"))
            await until(lambda: len(provider.batches) == 2)
            write(0.03)
            await gateway.reload()
            provider.held = False
            assert await asyncio.gather(before, between, call("after")) == ["before", "between", "after"]
            assert (len(provider.batches), provider.asked["cancel"], len(gateway.pool)) == (3, 0, 1)


@pytest.mark.parametrize("heartbeat", [False, True])
@pytest.mark.parametrize(
    ("path", "answer", "last_event"),
    [
        ("/v1/chat/completions", {"id": "c", "choices": [], "usage": USAGE}, "data: [DONE]"),
        ("/v1/responses", {"id": "r", "status": "incomplete"}, "event: response.incomplete"),
    ],
)
async def test_an_empty_answer_is_still_a_whole_stream(path, answer, last_event, heartbeat, tmp_path):
    beats = [{"use": "heartbeat", "models": {"batch/*": {"immediate": True}}}] if heartbeat else []
    async with deferring(tmp_path, Scripted(lambda body: response(answer)), plugins=beats) as test:
        reply = await test.client.post(path, json=chat_body("Hello", model="batch/big", stream=True))
        await test.idle()
        assert reply.headers["content-type"].startswith("text/event-stream")
        assert reply.text.split("\n\n")[-2].splitlines()[0] == last_event
        assert [record.outcome for record in test.records] == ["ok"]


async def test_a_provider_of_ones_own(tmp_path):
    class Shouting:
        async def upload(self, path, bodies):
            self.bodies = bodies
            return "in"

        async def create(self, path, file_id):
            return "job"

        async def poll(self, job_id):
            return Progress("completed", files=("out",))

        async def results(self, file_id):
            for name, body in self.bodies.items():
                if b"bug" in body:
                    raise KeyError("a bug")
                yield name, Result(200, completion({"content": "HELLO"}))

        async def delete(self, file_id):
            deleted.append(file_id)

        async def aclose(self):
            pass

    deleted = []
    plugin = Deferred(["big"], provider=Shouting(), window=0.01, poll=0.01)
    async with rig(plugins=[RULE, plugin], directory=tmp_path) as test:
        assert said(await ask(test)) == "HELLO"
        await until(lambda: deleted == ["in", "out"])
        assert said(await ask(test, "bug")) == (503, "batch_interrupted")


async def test_the_contract(tmp_path):
    await check_plugin(Deferred(["big"], "http://127.0.0.1:1", store=tmp_path, deadline=5))


async def test_a_wrong_key_is_named_and_never_shown(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "llmgate")
    async with deferring(tmp_path, provider := Scripted(), api_key="sk-wrong-0123456789") as test:
        reply = await ask(test)
        assert said(reply) == (502, "batch_not_submitted")
        assert "refused the gateway's credentials" in reply.text
        assert provider.asked["upload"] == 1
        assert "sk-wrong" not in reply.text + caplog.text + str(await test.gateway.status())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"url": None}, "missing key 'url'"),
        ({"url": "ftp://host"}, "url must be like"),
        ({"url": "http://user:secret@host"}, "no login"),
        ({"provider": "bedrock"}, 'provider must be "openai", "anthropic", "vertex"'),
        ({"bucket": "b"}, 'bucket is only for provider = "vertex"'),
        ({"fallbacks": {"big": "sim"}}, "`deadline`"),
        ({"fallbacks": {"bog": "sim"}, "deadline": 1}, "'bog'"),
        ({"window": 0}, "window"),
    ],
)
def test_a_mistake_in_the_options_is_named(options, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        Gateway(plugins=[deferred("http://127.0.0.1:1") | options], directory=tmp_path)


async def test_two_backends_cannot_share_a_name_and_construction_touches_nothing(tmp_path):
    twice = [deferred("http://127.0.0.1:1"), deferred("http://127.0.0.1:1", name="other"), "batches"]
    gateway = Gateway(plugins=twice, directory=tmp_path, open=True)
    assert ((await gateway.status())["batches"], list(tmp_path.iterdir())) == ({"jobs": []}, [])
    with pytest.raises(ConfigError, match="Set `backend`"):
        await gateway.start()
    await gateway.stop()


def test_check_and_explain_see_its_backend(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llmgate.toml").write_text(
        """plugins = [
            { use = "prefix", rules = [{ match = "batch/", tags = { tier = "batch" } }] },
            { use = "deferred", url = "https://provider.test/v1", models = ["big"] },
        ]"""
    )
    assert (cli.main(["check"]), cli.main(["explain", "--model", "batch/big"])) == (0, 0)
    said = " ".join(capsys.readouterr().out.split())
    assert "Warning" not in said
    assert "likely deferred" in said
