import asyncio

from llmgate.testing import Answer, Refusal, until
from tests.builtin.test_calls import KEYS, OOM, sent


async def found(worker, path, wanted=lambda data: True):
    async with asyncio.timeout(20):
        while not ((reply := await worker.client.get(path, headers=sent("ops"))).is_success and wanted(reply.json())):
            await asyncio.sleep(0.02)
    return reply.json()


async def test_any_worker_explains_a_call_while_it_runs_and_once_it_has_failed(cluster):
    await cluster.server(answer=Refusal(400, OOM, hold=(hold := asyncio.Event())))
    first, second = await cluster.workers(2, KEYS)
    call = asyncio.create_task(first.chat(headers=sent(own_id="mine")))
    assert [each["outcome"] for each in (await found(second, "/admin/calls/mine"))["data"]] == ["running"]
    hold.set()
    await call
    [ended] = (await found(second, "/admin/calls/mine", lambda data: data["data"][0]["status"]))["data"]
    assert ended["timeline"][-2]["error_text"] == OOM
    assert (await found(second, "/admin/calls?outcome=running"))["data"] == []


async def test_capture_that_one_worker_starts_holds_for_all(cluster, store):
    await cluster.server(answer=Answer("Kept."))
    first, second = await cluster.workers(2, KEYS, "capture")
    await first.client.post("/admin/capture", json={"callers": ["ann"]}, headers=sent("ops"))
    await found(second, "/admin/capture", lambda rule: rule["active"])
    ours = (await second.chat(headers=sent())).headers["x-request-id"]
    assert (await found(first, f"/admin/capture/calls/{ours}"))["answer"][0]["text"] == "Kept."
    assert all(store.client.ttl(key) > 0 for key in store.client.keys("*history*"))
    await first.client.delete("/admin/capture/calls", headers=sent("ops"))
    assert store.client.keys("*history:capture*") == []


async def test_in_an_outage_a_worker_shows_its_own_calls_and_shares_them_afterwards(cluster, store):
    await cluster.server()
    first, second = await cluster.workers(2, KEYS, "capture")
    store.kill()
    await until(lambda: not (first.report["connected"] or second.report["connected"]))
    await first.chat(headers=sent(own_id="mine"))
    await found(first, "/admin/calls/mine", lambda data: data["data"][0]["status"] == 200)
    assert (await found(first, "/admin/calls"))["store_away"]
    for path in ("/admin/calls/mine", "/admin/calls?outcome=failed", "/admin/capture/calls/any"):
        assert (await second.client.get(path, headers=sent("ops"))).status_code == 503
    assert (await second.client.get("/v1/account", headers=sent())).json()["missing"] == ["calls"]
    store.start()
    await found(second, "/admin/calls/mine")
