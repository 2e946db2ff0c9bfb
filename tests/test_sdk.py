"""The SDKs, in the gateway's own process."""

import asyncio

import anthropic
import httpx2
import openai
import pytest

from llmgate import Caller
from llmgate.sdk import GatewayTransport
from llmgate.testing import DEFAULT_ANSWER, Answer, SimulatedServer, rig, until
from tests.support import HELLO, openai_client

AUTH = {"use": "auth", "keys": [{"name": "web", "key": "k"}]}


def direct(test, caller=None):
    return httpx2.AsyncClient(transport=GatewayTransport(test.gateway, caller))


async def test_a_stream_is_live_and_closing_it_frees_the_slot():
    server = SimulatedServer(slots=1)
    server.script(Answer(after=1, hold=asyncio.Event()))
    async with (
        rig(server, plugins=[AUTH]) as test,
        openai_client("http://llmgate", http_client=direct(test, Caller("host"))) as sdk,
    ):
        async with await sdk.chat.completions.create(model="sim", messages=HELLO, stream=True) as stream:
            assert [(await anext(stream)).choices[0].delta.content for _ in range(2)] == [None, "This"]
        await test.idle()
        async with sdk.chat.completions.stream(model="sim", messages=HELLO) as stream:
            assert (await stream.get_final_completion()).choices[0].message.content == DEFAULT_ANSWER
        assert [model.id async for model in sdk.models.list()] == ["sim"]
    assert [(record.caller, record.outcome) for record in test.records] == [("host", "cancelled"), ("host", "ok")]


async def test_with_no_caller_the_key_is_authenticated():
    async with rig(plugins=[AUTH]) as test:
        async with anthropic.AsyncAnthropic(base_url="http://llmgate", api_key="k", http_client=direct(test)) as sdk:
            assert (await sdk.messages.create(model="sim", messages=HELLO, max_tokens=99)).content[
                0
            ].text == DEFAULT_ANSWER
        async with openai_client("http://llmgate", "wrong", http_client=direct(test)) as sdk:
            with pytest.raises(openai.AuthenticationError):
                await sdk.models.list()


async def test_the_sdks_timeout_applies():
    server = SimulatedServer(answer=Answer(hold=asyncio.Event()))
    async with rig(server) as test, openai_client("http://llmgate", http_client=direct(test), timeout=0.2) as sdk:
        with pytest.raises(openai.APITimeoutError):
            await sdk.chat.completions.create(model="sim", messages=HELLO)
        await until(lambda: server.hang_ups == 1)
