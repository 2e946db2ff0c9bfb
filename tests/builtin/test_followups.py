import asyncio

import openai
import pytest

from llmgate.testing import Answer, SimulatedServer, rig
from tests.support import openai_client

KEYS = {"use": "auth", "keys": [{"name": name, "key": name} for name in ("ada", "bob")]}


async def respond(sdk, stream, **fields):
    made = await sdk.responses.create(model="sim", input="Hello", stream=stream, **fields)
    return [event async for event in made][-1].response.id if stream else made.id


@pytest.mark.parametrize("stream", [False, True])
async def test_a_follow_up_returns_to_its_backend_and_only_for_its_caller(stream):
    servers = [SimulatedServer(kind="openai") for _ in range(3)]
    async with rig(*servers, plugins=[KEYS]) as test, openai_client(test.url, "ada") as ada:
        previous = await respond(ada, stream)
        for _ in range(4):
            previous = await respond(ada, stream, previous_response_id=previous)
        async with openai_client(test.url, "bob") as bob:
            for theirs in (previous, "resp_unknown"):
                with pytest.raises(openai.BadRequestError, match=f"id '{theirs}' not found"):
                    await respond(bob, stream, previous_response_id=theirs)
        assert [len(server.requests) for server in servers] == [5, 0, 0]

        await test.sockets[0].kill()
        with pytest.raises(openai.InternalServerError):
            await respond(ada, stream, previous_response_id=previous)
        assert [len(server.requests) for server in servers] == [5, 0, 0]


async def test_an_id_that_a_heartbeat_made_up_leads_home_too():
    servers = [SimulatedServer(kind="openai") for _ in range(2)]
    servers[0].script(Answer(hold=(release := asyncio.Event())))
    plugins = [KEYS, {"use": "heartbeat", "interval": 0.02}]
    async with rig(*servers, plugins=plugins) as test, openai_client(test.url, "ada") as ada:
        events = await ada.responses.create(model="sim", input="Hello", stream=True)
        announced = (await anext(events)).response.id
        release.set()
        assert [event async for event in events][-1].response.id == announced
        await respond(ada, False, previous_response_id=announced)
    assert servers[0].requests[1].json["previous_response_id"] != announced


@pytest.mark.parametrize(
    "fields",
    [
        '"Previous_Response_ID": "x"',
        '"previous_response_id": "x", "previous_response_id": null',
        '"previous_response_id": 1',
    ],
)
async def test_no_spelling_gets_past_the_check(fields):
    async with rig(plugins=[KEYS]) as test:
        reply = await test.client.post(
            "/v1/responses", content=f'{{"model": "sim", {fields}}}', headers={"x-api-key": "ada"}
        )
    assert (reply.status_code, len(test.servers[0].requests)) == (400, 0)


async def test_with_no_authenticator_the_backend_judges_an_unknown_id():
    async with rig(SimulatedServer(kind="vllm")) as test, openai_client(test.url) as sdk:
        assert await respond(sdk, False, previous_response_id="resp_from_before_a_restart")


async def test_a_follow_up_for_a_model_that_its_backend_lacks_is_not_worth_retrying():
    servers = SimulatedServer(kind="openai"), SimulatedServer(["other"], kind="openai")
    async with rig(*servers) as test, openai_client(test.url) as sdk:
        with pytest.raises(openai.BadRequestError, match=r"lacks 'other'\. Send the whole conversation"):
            await sdk.responses.create(model="other", input="More", previous_response_id=await respond(sdk, False))
