"""Slot gating, through sockets."""

import asyncio
import gc
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmgate import Backend, Gateway, GatewayError, State
from llmgate.testing import Answer, Refusal, SimulatedServer, chat_body, rig, until
from tests.support import hang_up, off, queue_reaches, read_until


def holding(**options):
    hold = asyncio.Event()
    return hold, SimulatedServer(answer=Answer(after=1, hold=hold), **{"slots": 1} | options)


async def test_hang_ups_timeouts_and_errors_leak_no_slot_with_the_collector_off():
    _, server = holding()
    gc.disable()
    try:
        async with rig((server, {"silence_timeout": 0.3}), plugins=off("failover")) as test:
            for _ in range(20):
                async with test.stream() as reply:
                    await read_until(reply.aiter_lines(), "data:")
            assert "timeouts.silence" in (await test.chat(stream=True)).text
            server.script(Refusal(500), "fine")
            assert [(await test.chat()).status_code for _ in range(2)] == [500, 200]
            await test.idle()
    finally:
        gc.enable()


async def test_a_slot_is_held_until_the_body_ends():
    async with rig(SimulatedServer(slots=1, decode_rate=300)) as test:
        replies = await asyncio.gather(*(test.chat(stream=True) for _ in range(5)))
        assert all(reply.text.endswith("[DONE]\n\n") for reply in replies)
        assert test.servers[0].peak == 1


async def test_a_full_backend_is_not_a_dead_one():
    hold, server = holding(slots=4)
    async with rig(server) as test:
        calls = asyncio.gather(*(test.chat() for _ in range(10)))
        await queue_reaches(test.gateway, 6)
        assert {(await test.client.get(path)).status_code for path in ("/v1/models", "/health", "/ready")} == {200}
        hold.set()
        assert ({reply.status_code for reply in await calls}, server.peak) == ({200}, 4)
        assert sum(record.waited > 0 for record in test.records) == 6


async def test_a_call_that_leaves_the_queue_never_reaches_a_backend():
    hold, server = holding()
    async with rig(server) as test, test.stream("first"):
        leaver = asyncio.create_task(test.chat("leaver"))
        await queue_reaches(test.gateway, 1)
        await hang_up(leaver)
        await queue_reaches(test.gateway, 0)
        hold.set()
        await test.idle()
        assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("limits", "status"), [({"queue_calls": 0}, 429), ({"queue_bytes": 10}, 429), ({"wait_seconds": 0.05}, 503)]
)
async def test_each_queue_limit_is_named(limits, status):
    async with rig(holding()[1], limits=limits) as test, test.stream():
        reply = await test.chat()
        assert reply.status_code == status
        assert f"limits.{min(limits)}" in reply.text
        assert "retry-after" in reply.headers


async def test_waiters_learn_at_once_that_their_last_backend_died():
    async with rig(holding()[1]) as test, test.stream():
        waiter = asyncio.create_task(test.chat())
        await queue_reaches(test.gateway, 1)
        await test.sockets[0].kill()
        assert "is live (down)" in (await waiter).text


async def test_a_header_lowers_a_priority_and_never_raises_it():
    hold, server = holding()
    async with rig(server) as test, test.stream("first"):
        calls = []
        for priority in ("background", "-1", "0", "9"):
            calls.append(asyncio.create_task(test.chat(priority, headers={"x-llmgate-priority": priority})))
            await queue_reaches(test.gateway, len(calls))
        assert (await test.chat(headers={"x-llmgate-priority": "high"})).status_code == 400
        hold.set()
        await asyncio.gather(*calls)
    assert [request.json["messages"][0]["content"] for request in server.requests] == [
        "first",
        "0",
        "9",
        "-1",
        "background",
    ]


async def test_a_hosted_backend_takes_only_the_overflow():
    async with rig((SimulatedServer(kind="openai"), {"overflow_after": 0.1}), holding()[1]) as test:
        async with test.stream() as first:
            assert first.headers["x-llmgate-backend"] == "b"
            assert (await test.chat("other")).headers["x-llmgate-backend"] == "a"
        attempt = test.records[0].attempts[0]
        assert attempt.reason == "overflow after 0.1 s"
        assert attempt.waited >= 0.1


@pytest.mark.parametrize(("kind", "max_models"), [("ollama", 1), ("llama.cpp", 2)])
async def test_models_are_swapped_seldom_and_never_under_a_call(kind, max_models):
    server = SimulatedServer([*"wxyz"], kind=kind, slots=1, max_models=max_models, load_seconds=0.05, decode_rate=900)
    async with rig(server) as test:
        replies = await asyncio.gather(*(test.chat(str(i), model="wxyz"[i % 4]) for i in range(40)))
    assert {reply.status_code for reply in replies} == {200}
    assert server.engine.unloaded_while_busy == 0
    assert server.engine.loads <= 8


async def test_a_call_goes_where_its_model_is_loaded():
    servers = [SimulatedServer(["x", "y"], kind="ollama", slots=1) for _ in range(2)]
    async with rig(*servers) as test:
        for number, model in enumerate("xyyxxxyy"):
            await test.chat(str(number), model=model)
    assert [server.engine.loads for server in servers] == [1, 1]
    assert test.records[-1].attempts[0].reason == "has the model loaded"


class SharedSlots:
    """A store as Redis would be: slow to answer, and with other workers' calls in it."""

    def __init__(self, seed=0):
        self.leases, self.outside, self.peak, self.refusals = {}, 0, 0, 0
        self.random = random.Random(seed)

    async def acquire(self, lease, model, limit):
        await self.dawdle()
        held = sum(slots for other, slots in self.leases.items() if other.backend is lease.backend) + self.outside
        if granted := max(min(lease.slots, limit - held), 0):
            self.leases[lease] = granted
            self.peak = max(self.peak, held + granted)
        self.refusals += not granted
        await self.dawdle()
        return granted

    def release(self, lease):
        self.leases.pop(lease, None)

    def watch(self, freed):
        self.freed = freed

    async def dawdle(self):
        for _ in range(self.random.randrange(4)):
            await asyncio.sleep(0)


async def test_the_store_has_the_last_word_and_wakes_waiters_from_outside():
    store = SharedSlots()
    store.outside = 2
    async with rig(SimulatedServer(slots=2, decode_rate=900)) as test:
        test.gateway.stores.slots = store
        calls = asyncio.gather(*(test.chat(str(i)) for i in range(6)))
        await queue_reaches(test.gateway, 6)
        assert not test.servers[0].requests
        store.outside = 1
        store.freed(test.gateway.pool.get("a"))
        assert {reply.status_code for reply in await calls} == {200}
        await test.idle()
    assert (test.servers[0].peak, store.peak, store.leases) == (1, 2, {})


STEPS = [
    Answer(),
    Answer(after=2, fault="die"),
    Answer(after=1, fault="error"),
    Refusal(500),
    Refusal(400),
    Refusal(503),
]
FIELDS = [{}, {"stream": True}, {"n": 3}, {"n": 5, "stream": True}, {"redundancy": 3}, {"redundancy": 2, "n": 3}]


@settings(max_examples=60)
@given(
    calls=st.lists(
        st.tuples(st.integers(0, 30), st.none() | st.integers(0, 120), st.sampled_from(FIELDS)), min_size=1, max_size=10
    ),
    script=st.lists(st.sampled_from(STEPS), max_size=8),
    shared=st.booleans(),
)
def test_no_order_of_arrivals_hang_ups_and_failures_overfills_or_leaks_a_slot(calls, script, shared):
    async def turns(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def scenario():
        servers, store = [SimulatedServer(slots=slots) for slots in (1, 2)], SharedSlots()
        for index, step in enumerate(script):
            servers[index % 2].script(step)
        plugins = ["vote", "resume", {"use": "failover", "pause": 0}]
        gateway = Gateway([Backend(app=server) for server in servers], plugins, open=True)
        if shared:
            gateway.stores.slots = store
        gateway.pool.watch(
            lambda b: b.live or asyncio.get_running_loop().call_soon(gateway.pool.set_state, b, State.READY)
        )
        gateway.pool.watch(
            lambda b: (
                b.state is State.BACKED_OFF
                and asyncio.get_running_loop().call_soon(gateway.pool.set_state, b, State.READY)
            )
        )

        async def call(fields):
            try:
                async with gateway.submit("/v1/chat/completions", chat_body(**fields)) as reply:
                    assert reply.body or [event async for event in reply.events()]
            except GatewayError as error:
                assert error.code != "internal_error"

        async def client(delay, patience, fields):
            await turns(delay)
            task = asyncio.create_task(call(fields))
            if patience is not None:
                await turns(patience)
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None

        async with gateway.lifespan(), asyncio.timeout(20):
            await asyncio.gather(*(client(*plan) for plan in calls))
            slots = (await gateway.status())["slots"]
            assert slots["waiting"] == 0
            assert not (any(slots["in_use"].values()))
            assert store.leases == {}
            assert not any(backend.in_flight for backend in gateway.pool)
            await until(lambda: not any(server.active for server in servers))
        assert all(server.peak <= server.slots for server in servers)
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(scenario())


async def test_background_calls_leave_as_many_slots_free_as_they_are_told():
    hold, server = holding(slots=3)
    async with rig(server, plugins=[{"use": "slots", "leave_free": 1}]) as test:
        jobs = asyncio.gather(*(test.chat(headers={"x-llmgate-priority": "background"}) for _ in range(4)))
        await queue_reaches(test.gateway, 2)
        async with test.stream():
            assert server.active == 3
        hold.set()
        assert {reply.status_code for reply in await jobs} == {200}


BACKGROUND = {"x-llmgate-priority": "background"}


async def test_a_pause_of_our_own_server_sends_neither_its_queue_nor_background_work_to_overflow():
    own, hosted, refuse = SimulatedServer(slots=1), SimulatedServer(), asyncio.Event()
    own.script(Refusal(503, hold=refuse))
    async with rig(own, (hosted, {"overflow_after": 60})) as test:
        calls = [asyncio.create_task(test.chat(headers=BACKGROUND))]
        await until(lambda: own.requests)
        calls += [asyncio.create_task(test.chat(headers=headers)) for headers in (None, BACKGROUND)]
        await queue_reaches(test.gateway, 2)
        refuse.set()
        assert ({reply.status_code for reply in await asyncio.gather(*calls)}, len(hosted.requests)) == ({200}, 0)


async def test_room_on_one_backend_lets_background_work_start_on_another():
    servers = [SimulatedServer(slots=1, answer=Answer(text, delay=0.05)) for text in "xyz"]
    async with rig(*servers, plugins=[{"use": "vote", "wait": "all"}, {"use": "slots", "leave_free": 1}]) as test:
        reply = await asyncio.wait_for(test.chat(redundancy=3, headers=BACKGROUND), 10)
        assert reply.headers["x-llmgate-vote-backends"] == "3"


async def test_background_choices_leave_slots_free():
    async with rig(server := SimulatedServer(slots=4), plugins=[{"use": "slots", "leave_free": 2}]) as test:
        assert len((await test.chat(n=4, headers=BACKGROUND)).json()["choices"]) == 4
        assert [received.json["n"] for received in server.requests] == [2, 2]


@pytest.mark.parametrize(
    ("fields", "slots"),
    [
        ({"prompt": "a, b"}, 1),
        ({"prompt": [1, 2, 3]}, 1),
        ({"prompt": ["a, b"]}, 1),
        ({"prompt": [[1, 2], [3]]}, 2),
        ({"prompt": ["a", "b"], "n": 2}, 4),
        ({"prompt": [""] * 600_000}, 5),
    ],
)
async def test_a_completion_takes_a_slot_for_each_answer(fields, slots):
    hold, server = holding(slots=5, context=10**7)
    async with rig(server) as test:
        call = asyncio.create_task(test.client.post("/v1/completions", json={"model": "sim"} | fields))
        await until(lambda: server.requests)
        assert test.gateway.pool.get("a").in_flight == slots
        hold.set()
        assert (await call).status_code == 200
