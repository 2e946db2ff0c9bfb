import asyncio
import contextlib

import ollama
import pytest

from llmgate.testing import DEFAULT_ANSWER, Answer, Refusal, SimulatedServer, rig, until
from tests.support import HELLO, fronting

KEYS = {"use": "auth", "keys": [{"name": "all", "key": "all"}, {"name": "few", "key": "few", "models": ["home/a*"]}]}
NAMES = {"use": "prefix", "rules": [{"match": "home/", "all_backends": True}], "require": True}


@contextlib.asynccontextmanager
async def pool(key):
    servers = [SimulatedServer(models, kind="ollama") for models in (["a:latest", "b:8b"], ["a:latest", "c:1b"])]
    async with rig(*servers, SimulatedServer(["not-ollama"]), plugins=[KEYS, NAMES]) as test:
        async with ollama.AsyncClient(test.url, headers={"authorization": f"Bearer {key}"}, trust_env=False) as client:
            yield test, client


async def test_the_ollama_package_sees_one_server_with_all_that_its_routes_can_serve():
    async with pool("all") as (test, client):
        listed = (await client.list()).models
        assert [(model.model, model.size) for model in listed] == [
            *((f"home/{n}", 1000) for n in ("a:latest", "b:8b", "c:1b")),
            ("home/not-ollama", 0),
        ]
        assert (await client.ps()).models == []
        assert (await client.chat("home/c:1b", HELLO)).message.content == DEFAULT_ANSWER
        assert [model.name for model in (await client.ps()).models] == ["home/c:1b"]
        assert "completion" in (await client.show("home/b:8b")).capabilities
        assert (await test.client.get("/api/version", headers={"x-api-key": "all"})).json()["version"] == "0.12.0"

        await test.sockets[1].kill()
        assert [model.model for model in (await client.list()).models] == [model.model for model in listed]


async def test_a_caller_sees_only_its_own_models():
    async with pool("few") as (_, client):
        assert [model.model for model in (await client.list()).models] == ["home/a:latest"]
        assert (await client.show("home/a")).capabilities
        with pytest.raises(ollama.ResponseError, match="may not use"):
            await client.show("home/b:8b")


async def test_show_does_not_wait_for_a_model_swap():
    async with pool("all") as (test, client):
        test.servers[1].script(Answer(hold=(release := asyncio.Event())))
        chatting = asyncio.create_task(client.chat("home/c:1b", HELLO))
        await until(lambda: test.servers[1].active)
        await test.sockets[0].kill()
        assert (await client.show("home/a")).capabilities
        release.set()
        await chatting


@pytest.mark.parametrize("models", [["sim"], []])
async def test_a_gateway_behind_a_gateway_is_not_taken_for_ollama(models):
    async with rig(SimulatedServer(models)) as inner, fronting(inner.url) as outer:
        assert [backend.kind for backend in outer.gateway.pool] == ["openai"]
        assert [model["name"] for model in (await inner.client.get("/api/tags")).json()["models"]] == models


async def test_a_model_is_one_model_with_and_without_latest():
    server = SimulatedServer(["a:latest", "b:latest"], kind="ollama")
    plugins = [
        {"use": "auth", "keys": [{"name": "ann", "key": "ann", "models": ["a", "a:latest", "b", "gpt"]}]},
        {"use": "prefix", "aliases": {"gpt": "a"}},
        {"use": "vote", "models": {"b:latest": 2}},
        {"use": "failover", "retries": 0, "fallbacks": {"a": ["b"]}},
    ]
    async with rig(server, plugins=plugins) as test:
        test.client.headers["authorization"] = "Bearer ann"
        assert [entry["id"] for entry in (await test.client.get("/v1/models")).json()["data"]] == [
            "a:latest",
            "b",
            "gpt",
        ]
        assert "x-llmgate-vote" in (await test.chat(model="b")).headers
        server.script(Refusal(500))
        assert (await test.chat(model="a:latest")).json()["model"] == "b"
        assert await test.gateway.check() == []
