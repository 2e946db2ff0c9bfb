import pytest

from llmgate.testing import SimulatedServer, rig

KEYS = [{"name": "paris", "key": "eu-key", "tags": {"region": "eu"}}, {"name": "roamer", "key": "any-key"}]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_a_caller_stays_in_its_region_even_when_that_is_down():
    servers = [(SimulatedServer(), {"tags": {"region": region}}) for region in ("us", "eu")]
    async with rig(*servers, plugins=[{"use": "auth", "keys": KEYS}, "region"]) as test:

        async def backends_of(key):
            replies = [await test.chat(f"{key} {i}", headers={"x-api-key": key}) for i in range(4)]
            return {reply.headers["x-llmgate-backend"] for reply in replies}

        assert await backends_of("eu-key") == {"b"}
        assert await backends_of("any-key") == {"a", "b"}

        await test.sockets[1].kill()
        served = len(test.servers[0].requests)
        assert (await test.chat(headers={"x-api-key": "eu-key"})).status_code == 502
        assert (await test.chat(headers={"x-api-key": "eu-key"})).status_code == 503
        assert len(test.servers[0].requests) == served
