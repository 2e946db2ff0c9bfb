import asyncio
import json
import logging

import pytest

from llmgate import BackendError, Caller, Claim, Failure, Gateway, GatewayError, History, Retry, hookimpl
from llmgate.testing import Answer, Refusal, SimulatedServer, chat_body, loopback_client, rig, serve, until
from tests.dialects import PATHS, request
from tests.support import hang_up, http_reply, off, queue_reaches, raw_rig, run_command

ROLES = {"ops": {"admin": True}, "eye": {"role": "viewer"}, "ann": {"team": "ml"}, "bob": {}}
KEYS = {"use": "auth", "keys": [{"name": name, "key": name, **rest} for name, rest in ROLES.items()]}
OOM = "CUDA out of memory while reading 'my private words'"


def sent(key="ann", own_id=None):
    return {"x-api-key": key} | ({"x-request-id": own_id} if own_id else {})


async def look_up(test, call_id, key="ops"):
    reply = await test.client.get(f"/admin/calls/{call_id}", headers=sent(key))
    assert reply.status_code == 200, reply.text
    return reply.json()["data"]


async def search(test, **asked):
    return (await test.client.get("/admin/calls", params=asked, headers=sent("ops"))).json()["data"]


def steps(call):
    return [(step["kind"], step["outcome"]) for step in call["timeline"]]


@pytest.mark.parametrize("dialect", PATHS)
async def test_a_failed_call_shows_the_backends_own_words_and_the_log_does_not(dialect, caplog):
    caplog.set_level(logging.INFO)
    server = SimulatedServer(kind="openai", routes=["chat"], answer=Refusal(500, OOM))
    plugins = [KEYS, {"use": "failover", "retries": 0}, {"use": "log", "format": "json"}]
    async with rig((server, {"routes": ["chat"]}), plugins=plugins) as test:
        reply = await test.client.post(PATHS[dialect], json=request(dialect), headers=sent(own_id="ticket 7/a"))
        [call] = await look_up(test, "ticket%207/a")
        assert await look_up(test, reply.headers["x-request-id"]) == [call]
    assert (call["id"], call["caller"], call["team"]) == (reply.headers["x-request-id"], "ann", "ml")
    assert call["summary"].endswith("a had an error of its own.")
    attempt, *notes, end = call["timeline"]
    assert (attempt["error_text"], attempt["outcome"]) == (OOM, "failed")
    assert OOM in end["error_text"]
    assert [f"translated from {dialect} to chat" in note["text"] for note in notes] == [True] * (dialect != "chat")
    assert call["id"] in caplog.text
    assert "CUDA" not in caplog.text


async def test_the_clients_own_id_is_neither_sent_on_nor_echoed_and_need_not_be_unique():
    async with rig(plugins=[KEYS], forward_headers=["x-request-id"]) as test:
        replies = [await test.chat(headers=sent(own_id="mine")) for _ in range(2)]
        ours = [reply.headers["x-request-id"] for reply in replies]
        assert [call["id"] for call in await look_up(test, "mine")] == ours[::-1]
        assert [got.headers["x-request-id"] for got in test.servers[0].requests] == ours
        assert "mine" not in str(replies[0].headers)

        await test.chat(headers=sent("bob", own_id=ours[0]))
        for spelling in (ours[0], f"{ours[0]}-2"):
            assert [call["caller"] for call in await look_up(test, spelling)] == ["ann"]
        await test.chat(headers=sent() | {"x-client-request-id": "codex-1"})
        assert len(await look_up(test, "codex-1")) == 1
        assert (await test.client.get("/admin/calls/min", headers=sent("ops"))).status_code == 404


async def test_a_wait_is_explained_while_it_lasts_when_it_ends_and_when_the_client_gives_up():
    hold = asyncio.Event()
    async with rig(SimulatedServer(slots=1, answer=Answer(hold=hold)), plugins=[KEYS]) as test:
        calls = {}
        for waiting, name in enumerate(("first", "slow", "left")):
            calls[name] = asyncio.create_task(test.chat(headers=sent(own_id=name)))
            await queue_reaches(test.gateway, waiting)
            await until(lambda: test.servers[0].active)
        [first], [slow] = await look_up(test, "first"), await look_up(test, "slow")
        assert steps(first)[-2:] == [("attempt", "running"), ("end", "running")]
        assert (slow["outcome"], slow["status"], slow["waited_for"]) == ("running", None, "slot")
        assert "is waiting for a free slot" in slow["summary"]
        assert len(await search(test, outcome="running")) == 3

        await hang_up(calls.pop("left"))
        await queue_reaches(test.gateway, 1)
        hold.set()
        await asyncio.gather(*calls.values())
        await test.idle()
        [slow], [left] = await look_up(test, "slow"), await look_up(test, "left")
        assert test.gateway.in_progress == {}
    assert steps(slow)[-3:] == [("wait", "ok"), ("attempt", "ok"), ("end", "ok")]
    wait, attempt, _ = slow["timeline"][-3:]
    assert wait["details"] == ["When the wait began, a had 1 of 1 slots in use."]
    assert wait["at"] + wait["seconds"] == pytest.approx(attempt["at"], abs=1e-4)
    assert (left["status"], left["waited_for"]) == (499, "slot")
    assert left["summary"].endswith("while the call waited for a free slot.")
    assert left["timeline"][-2]["details"][0].endswith("the queue held 1 other call.")


async def test_a_retry_and_a_vote_show_every_attempt():
    hold = asyncio.Event()
    servers = SimulatedServer(), SimulatedServer(), SimulatedServer(answer=Answer(hold=hold))
    async with rig(*servers, plugins=[KEYS, "vote"]) as test:
        reply = await test.chat(redundancy=3, headers=sent(own_id="vote"))
        [vote] = await look_up(test, "vote")
    assert sorted(step for step in steps(vote) if step[0] == "attempt") == [
        ("attempt", outcome) for outcome in ("cancelled", "ok", "ok")
    ]
    assert vote["timeline"][-2]["text"] == "Of the vote's 3 ballots, 2 agreed, 0 dissented, and 1 was cancelled."
    assert reply.headers["x-llmgate-vote-ballots"] == "agreed=2, dissented=0, abstained=0, cancelled=1"

    async with rig(SimulatedServer(answer=Refusal(500, OOM)), SimulatedServer(), plugins=[KEYS]) as test:
        await test.chat(headers=sent(own_id="retried"))
        [retried] = await look_up(test, "retried")
    tries = [(step["outcome"], step["error_text"]) for step in retried["timeline"] if step["kind"] == "attempt"]
    assert tries == [("failed", OOM), ("ok", None)]
    assert retried["summary"].endswith("On one try, a had an error of its own.")


async def test_a_page_that_names_an_address_is_for_admins_and_the_backends_key_for_nobody():
    async def proxy(wire):
        await wire.request()
        await wire.send(http_reply(b"<p>10.0.0.7:8000 refused sk-backend-secret</p>", 502, b""))

    async with raw_rig(
        proxy, plugins=[KEYS, *off("health", "failover")], backend={"api_key": "sk-backend-secret"}
    ) as test:
        reply = await test.chat(headers=sent(own_id="x"))
        said = (await look_up(test, "x"))[0]["timeline"][-2]["error_text"]
    assert "10.0.0.7" not in reply.text
    assert "10.0.0.7:8000 refused" in said
    assert "secret" not in said


async def test_search_by_caller_model_backend_outcome_and_status():
    servers = SimulatedServer(["one"]), SimulatedServer(["two"], answer=Refusal(400))
    async with rig(*servers, plugins=[KEYS]) as test:
        for number, (key, model) in enumerate([("ann", "one"), ("bob", "one"), ("ann", "two"), ("nobody", "one")]):
            await test.chat(model=model, headers=sent(key, str(number)))
        wanted = {
            "3210": {},
            "32": {"limit": 2},
            "20": {"caller": "ann"},
            "10": {"model": "one"},
            "2": {"backend": "b", "caller": "ann", "outcome": "failed", "status": 400},
            "3": {"status": 401, "model": ""},
            "": {"caller": "one"},
        }
        for ids, asked in wanted.items():
            assert "".join(call["client_request_id"] for call in await search(test, **asked)) == ids
        for asked in ({"outcome": "bad"}, {"limit": "0"}, {"calller": "ann"}):
            refused = await test.client.get("/admin/calls", params=asked, headers=sent("ops"))
            assert (refused.status_code, next(iter(asked)) in refused.text) == (400, True)


async def test_no_run_of_one_kind_of_call_pushes_out_a_failure_or_a_slow_call():
    server = SimulatedServer(
        answer=lambda body: {"fail": Refusal(500), "slow": Answer(delay=1.1)}.get(body.get("user"), "Hi")
    )
    plugins = [KEYS, {"use": "calls", "most_bytes": 16_384, "slow_seconds": 1}, *off("failover")]
    async with rig(server, plugins=plugins) as test:
        for name in ("fail", "slow"):
            await test.chat(user=name, headers=sent(own_id=name))
        for key in ["nobody"] * 100 + ["ann"] * 50:
            await test.chat(headers=sent(key))
        assert [(await look_up(test, name))[0]["status"] for name in ("fail", "slow")] == [500, 200]
        assert "was spent waiting for a to answer" in (await look_up(test, "slow"))[0]["summary"]
        kept = [entry async for entry in test.gateway.stores.history.read(History("calls/1", 1, 1000))]
    assert 12_000 < sum(map(len, kept)) <= 16_384


class Guard:
    @hookimpl
    def rewrite(self, call):
        if call.get("user"):
            raise GatewayError(400, f"Not allowed: {call.messages()[0].text}")
        return call


async def everything_readable(client, headers):
    paths = ["/admin/calls", "/admin/calls/x", "/admin/status", "/admin/backends", "/metrics", "/v1/account"]
    return "".join([(await client.get(path, headers=headers)).text for path in paths])


@pytest.mark.parametrize(("key", "reads"), [("ops", True), ("eye", False), ("bob", False), ("none", False)])
async def test_only_an_admin_reads_the_text_of_anothers_error(key, reads):
    refusal = Refusal(500, OOM, code="private")
    async with rig(SimulatedServer(answer=refusal), plugins=[KEYS, Guard(), *off("failover")]) as test:
        await test.chat(headers=sent(own_id="x"))
        await test.chat("my guarded words", user="u", headers=sent(own_id="x"))
        shown = await everything_readable(test.client, sent(key))
    assert ("private" in shown, "guarded" in shown) == (reads, reads)
    assert ("had an error of its own" in shown) == (key in ("ops", "eye"))


@pytest.mark.parametrize("opened", [{"open": True}, {}])
async def test_with_no_authenticator_only_a_gateway_for_local_clients_shows_it(opened):
    backend = {"app": SimulatedServer(answer=Refusal(500, OOM))}
    async with serve(Gateway([backend], off("failover"), **opened)) as front, loopback_client(front.url) as client:
        await client.post("/v1/chat/completions", json=chat_body(), headers={"x-request-id": "x"})
        assert ("private" in await everything_readable(client, {})) != bool(opened)


async def test_a_caller_is_told_of_its_own_calls_and_limits_and_asking_uses_none():
    limits = {"use": "limits", "calls_per_minute": 5, "teams": {"ml": {"models": {"s*": {"tokens_per_day": 1000}}}}}
    async with rig(plugins=[KEYS, limits]) as test:
        used = (await test.chat(headers=sent(own_id="hers"))).json()["usage"]["total_tokens"]
        await test.chat(headers=sent("bob", "his"))
        for _ in range(2):
            account = (await test.client.get("/v1/account", headers=sent())).json()
            assert [(each["name"], each["team"], each["used"], each["left"]) for each in account["allowances"]] == [
                ("calls per minute", None, 1, 4),
                ("tokens per day on 's*'", "ml", used, 1000 - used),
            ]
    assert [call["client_request_id"] for call in account["calls"]] == ["hers"]


async def test_a_task_that_is_told_to_wait_is_not_kept():
    async with rig(plugins=[KEYS, {"use": "limits", "calls_per_minute": 1}]) as test:
        await test.chat(headers=sent())
        with pytest.raises(GatewayError):
            async with test.gateway.submit(PATHS["chat"], chat_body(), caller=Caller("ann"), claim=Claim(task="t")):
                pass
        assert [call["status"] for call in await search(test)] == [200]


async def test_an_entry_in_the_first_format_opens():
    attempt = {"backend": "a", "model": "m", "outcome": "failed", "failure": "server", "started": 10, "duration": 1}
    record = {"id": "old", "path": "/p", "started": 10, "status": 500, "outcome": "failed", "attempts": [attempt]}
    entry = {"record": record, "client_request_id": "theirs", "backends_said": {"0": OOM}, "client_was_told": "No."}
    async with rig(plugins=[KEYS]) as test:
        test.gateway.stores.history.add(History("calls/1", 1 << 20, 60), "500", json.dumps(entry).encode())
        assert [step["error_text"] for step in (await look_up(test, "theirs"))[0]["timeline"]] == [OOM, "No."]


async def test_the_command_prints_a_timeline_as_text(monkeypatch):
    monkeypatch.setenv("LLMGATE_KEY", "ops")
    server = SimulatedServer(answer=Refusal(500, "out of \x1b[2J memory\nforged line"))
    async with rig(server, plugins=[KEYS, *off("failover")]) as test:
        ours = (await test.chat(headers=sent(own_id="a/../b?c"))).headers["x-request-id"]
        status, said = await run_command("calls", "a/../b?c", "--url", test.url)
        assert status == 0
        assert said.startswith(f"{ours}: It failed with 500")
        assert r"The error: out of \x1b[2J memory\nforged line" in said
        assert ours in (await run_command("calls", "--url", f"{test.url}/status", "--outcome", "failed"))[1]
        assert await run_command("calls", "--url", test.url, "--caller", "bob") == (0, "No call matches.\n")
        status, said = await run_command("calls", "unknown", "--url", test.url)
        assert (status, "No call with this id is kept" in said) == (1, True)
        assert "add its prefix" in (await run_command("calls", "--url", f"{test.url}/llm"))[1]


async def test_a_note_that_is_not_json_does_not_lose_the_call():
    class Odd:
        @hookimpl
        def rewrite(self, call):
            call.record.notes["odd"] = {"half": "\ud800"}
            return call

    async with rig(plugins=[KEYS, Odd()]) as test:
        await test.chat(headers=sent(own_id="x"))
        assert "Note from odd" in (await look_up(test, "x"))[0]["timeline"][-2]["text"]


async def test_running_calls_do_not_crowd_ended_ones_out_of_a_list():
    hold = asyncio.Event()
    server = SimulatedServer(slots=12, answer=lambda body: Answer(hold=hold if body.get("user") else None))
    async with rig(server, plugins=[KEYS]) as test:
        for _ in range(10):
            await test.chat(headers=sent())
        calls = [asyncio.create_task(test.chat(user="held", headers=sent())) for _ in range(12)]
        await until(lambda: server.active == 12)
        assert [call["outcome"] for call in await search(test, limit=10)] == ["running"] + ["ok"] * 9
        assert len(await search(test, outcome="running")) == 12
        hold.set()
        await asyncio.gather(*calls)


async def test_an_open_gateway_does_not_show_the_id_by_which_a_response_could_be_read():
    async with rig() as test:
        asked = request("responses", background=True)
        stored = (await test.client.post(PATHS["responses"], json=asked, headers={"x-request-id": "x"})).json()["id"]
        await test.client.get(f"/v1/responses/{stored}", headers={"x-request-id": "x"})
        await test.idle()
        shown = await everything_readable(test.client, {})
    assert "/v1/responses/..." in shown
    assert stored not in shown


async def test_a_backend_that_a_plugin_rules_out_is_an_attempt():
    class Picky:
        @hookimpl
        def attempt(self, call, backend, call_next):
            if backend.name == "a":
                raise BackendError(Failure.OVERFLOW, "Too long for a.", retry=Retry.OTHER_BACKEND)
            return call_next(call)

    async with rig(SimulatedServer(), SimulatedServer(), plugins=[KEYS, Picky()]) as test:
        await test.chat(headers=sent(own_id="x"))
        [call] = await look_up(test, "x")
        assert [each["id"] for each in await search(test, backend="a")] == [call["id"]]
    assert [step["error_text"] for step in call["timeline"] if step["kind"] == "attempt"] == ["Too long for a.", None]


async def test_a_pause_between_tries_a_broken_answer_and_a_models_load_are_named():
    plugins = [KEYS, {"use": "failover", "retries": 1, "pause": 0.6}]
    async with rig(SimulatedServer(answer=Refusal(500)), plugins=plugins) as test:
        await test.chat(headers=sent(own_id="x"))
        texts = [step["text"] for step in (await look_up(test, "x"))[0]["timeline"]]
    assert any(text.startswith("The pause after that failure took") for text in texts)

    server = SimulatedServer(["sim:latest"], kind="ollama", max_models=1, answer=Answer(after=2, fault="die"))
    async with rig(server, plugins=[KEYS]) as test:
        await test.chat(stream=True, headers=sent(own_id="x"))
        [call] = await look_up(test, "x")
        assert len(await search(test, model="sim:latest")) == 1
    assert call["summary"].startswith("Its answer had begun, and broke off")
    assert any("It had to load the model first." in step["details"] for step in call["timeline"])
