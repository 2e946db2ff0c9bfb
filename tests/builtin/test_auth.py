import hashlib

import pytest

from llmgate.testing import SimulatedServer, rig

AUTH = {
    "use": "auth",
    "keys": [
        {"name": "plain", "key": "one\n", "models": ["org/*"]},
        {"name": "hashed", "key": "sha256:" + hashlib.sha256(b"two").hexdigest()},
    ],
}


@pytest.mark.parametrize(
    ("headers", "caller"),
    [
        ({"authorization": "Bearer one"}, "plain"),
        ({"authorization": "bearer  two"}, "hashed"),
        ({"x-api-key": "two"}, "hashed"),
        ({"api-key": "one"}, "plain"),
        ({"authorization": "Bearer placeholder", "x-api-key": "one"}, "plain"),
        ({"authorization": "Bearer on"}, None),
        ({"x-api-key": AUTH["keys"][1]["key"]}, None),
        ({"x-api-key": "é".encode("latin-1")}, None),
        ({}, None),
    ],
)
async def test_a_key_names_its_caller(headers, caller):
    async with rig(SimulatedServer(["org/x"]), plugins=[AUTH]) as test:
        reply = await test.chat(model="org/x", headers=headers)
        assert (reply.status_code, test.records[0].caller) == (200 if caller else 401, caller)
        assert (await test.client.get("/health")).status_code == 200


async def test_a_caller_sees_and_uses_only_its_models():
    async with rig(SimulatedServer(["org/x", "secret-x"]), plugins=[AUTH]) as test:
        test.client.headers["x-api-key"] = "one"
        assert [model["id"] for model in (await test.client.get("/v1/models")).json()["data"]] == ["org/x"]
        assert (await test.chat(model="secret-x")).status_code == (await test.chat(model="absent")).status_code == 403
        assert "secret-x" not in (await test.chat(model="org/secret-y")).text
        assert (await test.client.get("/v1/models/secret-x")).status_code == 404
