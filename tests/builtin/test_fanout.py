import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgate import hookimpl
from llmgate.builtin.fanout.merge import Merger
from llmgate.builtin.fanout.parts import Unassigned
from llmgate.protocol import assemble_completion
from llmgate.testing import Answer, Refusal, SimulatedServer, rig, until
from tests.support import HELLO, SSE_HEAD, chunked, chunks_of, delta, events_of, http_reply, off, openai_client, raw_rig

SEEDED = "seed is {seed}"


def texts(completion):
    return [(choice["index"], choice["message"]["content"]) for choice in completion["choices"]]


def expected(count, seed):
    return [(index, f"seed is {seed + index}") for index in range(count)]


@given(st.integers(1, 30), st.lists(st.tuples(st.integers(1, 8), st.integers(0, 8))))
def test_any_splitting_covers_each_choice_once(count, parts):
    unassigned, made = Unassigned(count), []
    for slots, answered in [*parts, *[(3, 3)] * count]:
        if unassigned:
            indexes = unassigned.take(slots)
            assert 1 <= len(indexes) <= slots
            made += indexes[:answered]
            unassigned.give_back(indexes[answered:])
    assert sorted(made) == list(range(count))


@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_any_interleaving_of_parts_merges_into_one_well_formed_stream(sizes, random):
    sources, start = [], 0
    for part, size in enumerate(sizes):
        for own in range(size):
            deltas = [{"role": "assistant"}, {"content": "choice "}, {"content": str(start + own)}]
            chunks = [{"id": f"part-{part}", "choices": [{"index": own, "delta": delta}]} for delta in deltas]
            sources.append((range(start, start + size), chunks))
        start += size
    merger, events = Merger(chat=True), []
    while sources := [source for source in sources if source[1]]:
        indexes, chunks = random.choice(sources)
        events += merger.add_chunk(chunks.pop(0), indexes)
    choices = [event.json()["choices"][0] for event in events]
    assert list(dict.fromkeys(choice["index"] for choice in choices)) == list(range(start))
    assert sum("role" in choice["delta"] for choice in choices) == start
    assert len({event.json()["id"] for event in events}) == 1
    assert texts(assemble_completion(events)) == [(index, f"choice {index}") for index in range(start)]


@pytest.mark.parametrize("kinds", [["llama.cpp"] * 3, ["vllm"] * 3, ["ollama"], ["llama.cpp", "ollama", "openai"]])
@pytest.mark.parametrize("count", [3, 20])
async def test_n_choices_come_as_one_reply_or_one_stream(kinds, count):
    servers = [
        SimulatedServer(kind=kind, slots=2 if kind == "llama.cpp" else None, answer=SEEDED, decode_rate=300)
        for kind in kinds
    ]
    for server in servers:
        server.engine.loaded["sim"] = None
    async with rig(*servers) as test:
        plain = (await test.chat(n=count, seed=7)).json()
        raw = (await test.chat("Other", n=count, seed=7, stream=True, stream_options={"include_usage": True})).content
        await test.idle()
    chunks = chunks_of(raw)
    for completion in (plain, assemble_completion(events_of(raw))):
        assert texts(completion) == expected(count, 7)
        assert (completion["usage"]["prompt_tokens"], completion["usage"]["completion_tokens"]) == (2, 3 * count)
    assert (
        len({chunk["id"] for chunk in chunks}),
        sum("usage" in chunk for chunk in chunks),
        raw.count(b"[DONE]"),
    ) == (1, 1, 1)
    assert all(server.requests and server.peak <= (server.slots or count) for server in servers)


async def test_the_sdks_stream_helper_takes_it_when_the_first_choice_comes_last():
    async with rig(SimulatedServer(answer=Answer(SEEDED, delay=0.1)), SimulatedServer(answer=SEEDED)) as test:
        async with (
            openai_client(test.url) as sdk,
            sdk.chat.completions.stream(model="sim", messages=HELLO, n=4, seed=0) as stream,
        ):
            final = await stream.get_final_completion()
    assert [(c.index, c.message.content) for c in final.choices] == expected(4, 0)
    assert ({choice.message.role for choice in final.choices}, final.usage) == ({"assistant"}, None)


async def test_a_call_is_split_by_what_each_backend_can_take_now():
    hold = asyncio.Event()
    async with rig(*(SimulatedServer(slots=slots, answer=Answer(hold=hold)) for slots in (1, 3, 8))) as test:
        call = asyncio.create_task(test.chat(n=12))
        await until(lambda: [server.active for server in test.servers] == [1, 3, 8])
        hold.set()
        assert len((await call).json()["choices"]) == 12


async def test_text_completions_and_n_cmpl_are_spread_too():
    async with rig(SimulatedServer(slots=1, answer=SEEDED), SimulatedServer(slots=1, answer=SEEDED)) as test:
        reply = await test.client.post("/v1/completions", json={"model": "sim", "prompt": "x", "n_cmpl": 3, "seed": 1})
        assert [choice["text"] for choice in reply.json()["choices"]] == [text for _, text in expected(3, 1)]


async def test_with_no_seed_none_is_made_up():
    async with rig(SimulatedServer(slots=1)) as test:
        await test.chat(n=2)
        await test.chat(n=2, seed=-1)
        assert [request.json.get("seed") for request in test.servers[0].requests] == [None, None, -1, -1]


@pytest.mark.parametrize("behaviour", ["ignores", "refuses"])
async def test_a_server_that_caps_n_in_its_own_way_still_gives_them_all(behaviour):
    def answer(request):
        return Refusal(400, "n must be 1") if behaviour == "refuses" and "n" in request else SEEDED

    server = SimulatedServer(kind="ollama" if behaviour == "ignores" else "openai", slots=None, answer=answer)
    async with rig((server, {"kind": "openai"})) as test:
        assert texts((await test.chat(n=4, seed=0)).json()) == expected(4, 0)


@pytest.mark.parametrize("failure", [Refusal(500), Answer(after=1, fault="die")])
async def test_a_failed_part_is_retried_alone(failure):
    async with rig(SimulatedServer(slots=2, answer=failure), SimulatedServer(slots=2, answer=SEEDED)) as test:
        assert texts((await test.chat(n=4, seed=0)).json()) == expected(4, 0)
        assert sum(request.json["n"] for request in test.servers[1].requests) == 4


async def test_a_dying_server_with_many_parts_costs_one_retry():
    doomed = SimulatedServer(kind="ollama", slots=None, answer=Answer(hold=asyncio.Event()))
    doomed.engine.loaded["sim"] = None
    async with rig((doomed, {"slots": 4}), SimulatedServer(slots=4, answer=Answer(SEEDED, delay=0.2))) as test:
        call = asyncio.create_task(test.chat(n=8, seed=0))
        await until(lambda: doomed.active == 4)
        await test.sockets[0].kill()
        assert texts((await call).json()) == expected(8, 0)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_final_failure_keeps_its_status_and_cancels_its_siblings(stream):
    refuse = asyncio.Event()
    servers = (
        SimulatedServer(slots=1, answer=Answer(hold=asyncio.Event())),
        SimulatedServer(slots=1, answer=Refusal(422, hold=refuse)),
    )
    async with rig(*servers) as test:
        call = asyncio.create_task(test.chat(n=2, stream=stream))
        await until(lambda: servers[0].active)
        refuse.set()
        assert (await call).status_code == 422
        await test.idle()
        assert servers[0].hang_ups == 1


async def test_without_fanout_n_takes_as_many_slots_as_it_uses():
    async with rig(SimulatedServer(slots=3, decode_rate=300), plugins=off("fanout")) as test:
        await asyncio.gather(*(test.chat(n=2) for _ in range(3)))
        assert test.servers[0].peak == 2
        assert test.records[0].usage.completion_tokens == 18
        assert test.records[0].usage.estimated is True


async def test_one_failed_part_does_not_make_its_backend_suspect():
    async with rig(SimulatedServer(slots=1), SimulatedServer(slots=1)) as test:
        test.servers[0].script(Refusal(500), Answer(delay=0.3))
        assert len((await test.chat(n=8)).json()["choices"]) == 8
        assert test.gateway.pool.get("a").state == "ready"


@pytest.mark.parametrize("body", [b"", b"[1]", b'{"choices":[null,{"index":"0"}]}'])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_malformed_answer_is_the_backends_fault(body, stream):
    async def handle(wire):
        while await wire.request():
            await wire.send(http_reply(body))

    async with raw_rig(handle) as test:
        assert (await test.chat(n=2, stream=stream)).status_code == 502


async def test_a_choice_from_a_fallback_says_so():
    (big := SimulatedServer(slots=1, answer="sim")).script("sim", Refusal(500))
    fallbacks = {"use": "failover", "fallbacks": {"sim": ["small"]}}
    async with rig(big, SimulatedServer(["small"], answer="small"), plugins=[fallbacks]) as test:
        reply = (await test.chat(n=3)).json()
    assert sorted(
        (choice.get("model", reply["model"]), choice["message"]["content"]) for choice in reply["choices"]
    ) == [
        ("sim", "sim"),
        ("sim", "sim"),
        ("small", "small"),
    ]


async def test_a_400_in_the_middle_of_a_parts_stream_does_not_repeat_its_text():
    async def server(wire):
        await wire.request()
        error = b'data: {"error": {"message": "No.", "code": 400}}\n\n'
        await wire.send(SSE_HEAD, chunked(delta("Hello ")), chunked(error), b"0\r\n\r\n")

    async with raw_rig(server) as test:
        reply = await test.chat(n=2, stream=True)
        assert reply.text.count("Hello") == 1
        assert "No." in reply.text


@pytest.mark.parametrize(("asked", "made"), [(1, 2), (3, 1)])
async def test_an_n_that_a_plugin_sets_counts_as_the_clients_would(asked, made):
    class SetsN:
        @hookimpl
        def rewrite(self, call):
            return call.with_fields(n=made) if made > 1 else call.without("n")

    async with rig(SimulatedServer(slots=1), SimulatedServer(slots=1), plugins=[SetsN()]) as test:
        assert len((await test.chat(n=asked)).json()["choices"]) == made
    assert sum(len(server.requests) for server in test.servers) == made
