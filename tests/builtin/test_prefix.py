import pytest

from llmgate import Gateway
from llmgate.testing import SimulatedServer, chat_body, rig
from tests.support import chunks_of

PREFIX = {
    "use": "prefix",
    "rules": [
        {"match": "local/", "tags": {"site": "here"}},
        {"match": "cloud/", "replace": "qwen/"},
        {"match": "local/org/", "replace": "never/"},
    ],
    "aliases": {"gpt-4o": "qwen/big"},
}


def servers():
    here = SimulatedServer(["org/x:Q4", "local/x"], kind="vllm")
    return (here, {"tags": {"site": "here"}}), SimulatedServer(["org/x:Q4", "qwen/big"], kind="vllm")


@pytest.mark.parametrize(
    ("asked", "sent"),
    [("local/org/x:Q4", "org/x:Q4"), ("local/local/x", "local/x"), ("cloud/big", "qwen/big"), ("gpt-4o", "qwen/big")],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_exactly_one_prefix_goes_and_replies_show_the_name_asked_for(asked, sent, path):
    async with rig(*servers(), plugins=[PREFIX]) as test:
        assert (await test.client.post(path, json=chat_body(model=asked))).json()["model"] == asked
        chunks = chunks_of((await test.client.post(path, json=chat_body(model=asked, stream=True))).content)
        shown = {(chunk.get("message") or chunk.get("response") or chunk).get("model") for chunk in chunks}
        assert shown - {None} == {asked}
        assert {request.json["model"] for server in test.servers for request in server.requests} == {sent}


@pytest.mark.parametrize("require", [False, True])
async def test_every_listed_name_works(require):
    async with rig(*servers(), plugins=[PREFIX | {"require": require}]) as test:
        listed = [model["id"] for model in (await test.client.get("/v1/models")).json()["data"]]
        bare = [] if require else ["org/x:Q4", "qwen/big"]
        assert listed == [*bare, "gpt-4o", "local/org/x:Q4", "local/local/x", "cloud/big"]
        assert {(await test.chat(model=name)).status_code for name in listed} == {200}
        assert (await test.chat(model="qwen/big")).status_code == (404 if require else 200)
        assert (await test.chat(model="cloud/")).status_code == 400


async def test_a_rules_tags_confine_its_calls_even_in_failure():
    async with rig(*servers(), plugins=[PREFIX]) as test:
        assert (await test.chat(model="local/qwen/big")).json()["error"]["code"] == "no_route"
        await test.sockets[0].kill()
        assert (await test.chat(model="local/org/x:Q4")).status_code == 502
        assert not test.servers[1].requests


async def test_a_backends_own_name_for_a_model_stays_out_of_sight():
    async with rig(
        (SimulatedServer(["qwen/qwen3-32b"], kind="openai"), {"models": {"qwen3": "qwen/qwen3-32b"}})
    ) as test:
        assert (await test.chat(model="qwen3")).json()["model"] == "qwen3"
        assert test.servers[0].requests[0].json["model"] == "qwen/qwen3-32b"


async def test_check_warns_of_a_rule_whose_tags_no_backend_has():
    (warning,) = await Gateway([{"url": "x"}], [PREFIX]).check()
    assert "no backend has the tags of the rule for 'local/'" in warning
