import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgate import Gateway
from llmgate.builtin.capture.transcript import Excerpt
from llmgate.testing import Answer, SimulatedServer, rig, until
from tests.builtin.test_calls import KEYS, look_up, sent
from tests.dialects import PATHS, ask
from tests.support import read_until, run_command

ANSWER = Answer("It is 4 °C.\nTake a coat.", [("weather", {"city": "Oslo"})], "They want the weather.")
RULE, OPS = "/admin/capture", sent("ops")


async def start(test, **rule):
    reply = await test.client.post(RULE, json=rule, headers=OPS)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def captured(test, record=None, key="ops"):
    await test.idle()
    return await test.client.get(f"{RULE}/calls/{(record or test.records[-1]).id}", headers=sent(key))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", PATHS)
async def test_a_prompt_and_its_answer_are_kept_in_every_dialect_and_the_client_sees_no_difference(dialect, stream):
    async with rig(SimulatedServer(kind="vllm", routes=["chat"], answer=ANSWER), plugins=[KEYS, "capture"]) as test:
        before = await ask(test.url, dialect, stream=stream, key="ann")
        assert (await captured(test)).status_code == 404
        await start(test, callers=["a*"])
        assert await ask(test.url, dialect, stream=stream, key="ann") == before
        found = (await captured(test)).json()
        assert (await look_up(test, found["id"]))[0]["captured"]
    assert "Hello" in found["request"]
    assert "coat" in found["reply"]
    blocks = {block["kind"]: block for block in found["answer"]}
    assert len(blocks) == len(found["answer"])
    assert blocks["text"]["text"] == ANSWER.text
    assert (blocks["tool_call"]["name"], json.loads(blocks["tool_call"]["text"])) == ANSWER.tool_calls[0]


async def test_only_chosen_calls_are_kept_until_it_is_stopped_and_only_admins_read_them(caplog):
    async with rig(SimulatedServer(["one", "two"]), plugins=[KEYS, "capture"]) as test:
        assert (await start(test, callers=["ann"], models=["one"]))["by"] == "ops"
        for key, model in (("ann", "one"), ("ann", "two"), ("bob", "one")):
            await test.chat("private", model=model, headers=sent(key))
        assert not (await test.client.delete(RULE, headers=OPS)).json()["active"]
        await test.chat(model="one", headers=sent())
        assert [(await captured(test, record)).status_code for record in test.records] == [200, 404, 404, 404]

        first = test.records[0]
        for key in ("ann", "eye"):
            assert (await captured(test, first, key)).status_code == 403
            assert (await test.client.post(RULE, json={"callers": ["*"]}, headers=sent(key))).status_code == 403
        await test.client.delete(f"{RULE}/calls", headers=OPS)
        assert (await captured(test, first)).status_code == 404
    assert f"'ops' read the capture of {first.id}" in caplog.text
    assert "private" not in caplog.text


async def test_capture_ends_by_itself_and_so_does_what_it_kept():
    async with rig(plugins=[KEYS, {"use": "capture", "keep_seconds": 0.05}]) as test, asyncio.timeout(30):
        await start(test, models=["*"])
        await test.chat(headers=sent())
        while (await captured(test)).status_code == 200:
            await asyncio.sleep(0.01)
        await start(test, models=["*"], seconds=0.05)
        while (await test.client.get(RULE, headers=OPS)).json()["active"]:
            await asyncio.sleep(0.01)
        await test.chat(headers=sent())
        await test.idle()
        assert ["captured" in record.notes for record in test.records] == [True, False]


@pytest.mark.parametrize(
    ("rule", "named"),
    [({}, "`callers`"), ({"callers": "ann"}, "callers"), ({"models": ["*"], "seconds": 1e6}, "longest_seconds")],
)
async def test_a_rule_must_choose_calls_and_end(rule, named):
    async with rig(plugins=[KEYS, "capture"]) as test:
        refused = await test.client.post(RULE, json=rule, headers=OPS)
    assert (refused.status_code, named in refused.text) == (400, True)


async def test_with_no_authenticator_it_cannot_be_started_or_read():
    async with rig(plugins=["capture"]) as test:
        assert (await test.client.post(RULE, json={"callers": ["*"]})).status_code == 403
        assert (await test.client.get(f"{RULE}/calls/any")).status_code == 403
    assert "list `auth`" in (await Gateway([], ["capture"]).check())[0]


async def test_long_parts_are_cut_keys_are_masked_and_a_broken_off_answer_is_kept(monkeypatch):
    monkeypatch.setenv("LLMGATE_KEY", "ops")
    server = SimulatedServer(answer=Answer("one two three four", after=3, hold=asyncio.Event()))
    async with rig(server, plugins=[KEYS, {"use": "capture", "part_bytes": 2048}]) as test:
        await start(test, callers=["ann"])
        servers = [{"authorization_token": 'sk-"mcp', "headers": {"Authorization": "Bearer sk-mcp"}}]
        async with test.stream(f"first {'word ' * 2000} last", mcp_servers=servers, headers=sent()) as reply:
            await read_until(reply.aiter_lines(), "three")
        await until(lambda: test.records)
        found = (await captured(test)).json()
        _, said = await run_command("calls", found["id"], "--captured", "--url", test.url)
    assert found["cut"]
    assert len(found["request"]) < 2100
    assert [word in found["request"] for word in ("first", "last", "mcp_servers", "sk-", 'mcp"')] == [1, 1, 1, 0, 0]
    assert found["answer"][0]["text"].startswith("one two")
    assert "Answer (text)\n  one two" in said


@given(st.lists(st.text("abcdef", max_size=12), max_size=6))
def test_an_excerpt_has_the_start_and_the_end_however_they_came(pieces):
    excerpt, whole = Excerpt(10), "".join(pieces)
    for piece in pieces:
        excerpt.add(piece.encode())
    assert str(excerpt) == (f"{whole[:5]}\n[{len(whole) - 10} bytes left out]\n{whole[-5:]}" if excerpt.cut else whole)
