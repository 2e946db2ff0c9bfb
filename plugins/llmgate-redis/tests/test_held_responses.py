import asyncio
from base64 import b64decode

import pytest

from llmgate.testing import Answer, until

SHARED = {"use": "responses", "shared": True}
FIRST = {"model": "sim", "input": "My name is Ada."}


def text_in(store):
    return b"".join(b64decode(store.client.get(key)) for key in store.client.keys("*:memo:*"))


@pytest.mark.parametrize("shared", [False, True])
async def test_a_conversation_reaches_redis_only_if_the_operator_says_so(cluster, store, shared):
    server = await cluster.server()
    one, other = await cluster.workers(2, *[SHARED] * shared)
    name = (await one.client.post("/v1/responses", json=FIRST)).json()["id"]
    second = await other.client.post("/v1/responses", json=FIRST | {"input": "And?", "previous_response_id": name})
    assert (second.status_code, b"Ada" in text_in(store)) == (200 if shared else 400, shared)
    assert [b"Ada" in request.body for request in server.requests] == [True] * (1 + shared)
    assert any("shared = true" in warning for warning in await one.gateway.check()) != shared


async def test_a_deletion_reaches_redis_and_an_outage_is_not_taken_for_one(cluster, store):
    await cluster.server()
    one, other = await cluster.workers(2, SHARED)
    path = "/v1/responses/" + (await one.client.post("/v1/responses", json=FIRST)).json()["id"]
    assert (await other.client.delete(path)).json()["deleted"]
    assert ((await one.client.get(path)).status_code, b"Ada" in text_in(store)) == (404, False)
    path = "/v1/responses/" + (await one.client.post("/v1/responses", json=FIRST)).json()["id"]
    store.kill()
    await until(lambda: not other.report["connected"])
    assert (await other.client.get(path)).status_code == 503


async def test_another_worker_polls_and_cancels_a_background_response(cluster):
    server = await cluster.server(answer=Answer(hold=asyncio.Event()))
    one, other = await cluster.workers(2, SHARED)
    path = "/v1/responses/" + (await one.client.post("/v1/responses", json=FIRST | {"background": True})).json()["id"]
    await until(lambda: server.active)
    assert (await other.client.get(path)).json()["status"] == "in_progress"
    assert (await other.client.post(f"{path}/cancel")).json()["status"] == "cancelled"
    await until(lambda: server.hang_ups)
    assert (await one.client.get(path)).json()["status"] == "cancelled"


async def test_a_background_response_fails_when_its_worker_stops(cluster, store):
    server = await cluster.server(answer=Answer(hold=asyncio.Event()))
    one, other = await cluster.workers(2, SHARED)
    path = "/v1/responses/" + (await one.client.post("/v1/responses", json=FIRST | {"background": True})).json()["id"]
    await until(lambda: server.active)
    await one.gateway.drain(0)
    await one.gateway.stop()
    (heartbeat,) = store.client.keys("*running*")
    assert 0 < store.client.ttl(heartbeat) <= 15
    store.client.delete(heartbeat)
    assert (await other.client.get(path)).json()["status"] == "failed"
