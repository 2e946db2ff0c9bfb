import pytest

from llmgate.testing import SimulatedServer
from tests.dialects import PATHS, request


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
async def test_a_translated_call_is_capped_by_the_balance_and_charged_in_every_dialect(database, kind):
    server = SimulatedServer(kind=kind, answer="word " * 50)
    options = {"kind": kind, "routes": ["chat" if kind == "openai" else "messages"]}
    async with database.gateway((server, options), prepaid=True) as test:
        spent = 0
        for dialect, path in PATHS.items():
            for stream in (False, True):
                await test.fund(7)
                body = request(dialect, stream=stream)
                body.pop("max_tokens", None)
                assert (await test.client.post(path, json=body)).status_code == 200
                assert (server.requests[-1].json["max_tokens"], await test.wallet()) == (7, (0, spent := spent + 7, 0))
