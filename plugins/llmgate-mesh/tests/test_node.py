"""Real nodes on loopback sockets, with tiny models of random weights."""

import asyncio
import contextlib
import functools
import json
import shutil
import weakref
from types import SimpleNamespace

import openai
import pytest
from llmgate_mesh.network import Networks
from llmgate_mesh.node.request import ChatRequest
from llmgate_mesh.node.settings import Settings
from llmgate_mesh.wire import Envelope

from llmgate import ConfigError
from llmgate.testing import loopback_client, serve, until

from .support import KEY, LOOPBACK, MODEL, Relay, bearer, gateway_with, mesh, sdk, text_and_usage, unsplit

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

WIDTH = 32
SHARDS = (range(1), range(1, 3), range(3, 4))
CHAT = [{"role": "user", "content": "Héllo! Tell me about the tides, the moon and the sea."}]
FAMILIES = {
    "llama": {"tie_word_embeddings": False},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 16},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    import torch
    import transformers

    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    @functools.cache
    def make(family="llama"):
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=len(tokenizer),
            num_hidden_layers=4,
            initializer_range=0.3,
            eos_token_id=tokenizer.eos_token_id,
            **sizes | FAMILIES[family],
        )
        folder = tmp_path_factory.mktemp(family)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="20KB")
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make


def load(folder, layers, dtype="float32"):
    from llmgate_mesh.node.checkpoint import Checkpoint
    from llmgate_mesh.node.model import Model

    return Model(Checkpoint(str(folder)), layers, dtype)


loaded = functools.cache(load)


@contextlib.asynccontextmanager
async def route(folder, corrupt=None, dtype="float32", networks=LOOPBACK, **options):
    """Three nodes, with a relay before the last, and a client that tells the first of them as a gateway would."""
    from llmgate_mesh.node.app import NodeServer

    settings = Settings("sim", KEY, Networks.parse(networks), threads=1, **options)
    nodes = [NodeServer(loaded(folder, layers, dtype), settings) for layers in SHARDS]
    async with contextlib.AsyncExitStack() as stack:
        sockets = [await stack.enter_async_context(serve(node.app)) for node in nodes]
        relay = Relay(sockets[2].url, corrupt)
        urls = [sockets[0].url, sockets[1].url, (await stack.enter_async_context(serve(relay, lifespan="off"))).url]
        shards = [{"endpoint": u, "shard_start": s[0], "shard_end": s[-1]} for u, s in zip(urls, SHARDS, strict=True)]
        client = await stack.enter_async_context(sdk(urls[0], KEY))
        chat = functools.partial(
            client.chat.completions.create,
            model="sim",
            messages=CHAT,
            max_tokens=12,
            temperature=0,
            extra_headers={"x-meshnet-route": json.dumps(shards[1:])},
        )

        def sessions():
            return [len(node.runner.sessions) for node in nodes]

        yield SimpleNamespace(chat=chat, nodes=nodes, sockets=sockets, shards=shards, relay=relay, sessions=sessions)
        await until(lambda: not any(sessions()))


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_gives_the_unsplit_models_tokens(family, tiny):
    async with route(tiny(family), chunk_tokens=7, compress=True) as test:
        completion = await test.chat()
    assert text_and_usage(completion) == unsplit(tiny(family), CHAT, 12)
    assert (completion.choices[0].finish_reason, test.relay.seen[0]["x-meshnet-encoding"]) == ("length", "zstd")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
async def test_half_precision(dtype, tiny):
    async with route(tiny(), dtype=dtype) as test:
        assert text_and_usage(await test.chat()) == unsplit(tiny(), CHAT, 12, dtype)
        assert test.relay.seen[0]["x-meshnet-dtype"] == dtype


def test_a_node_needs_only_the_files_with_its_own_layers(tiny, tmp_path):
    files = json.loads((shutil.copytree(tiny(), tmp_path / "m") / "model.safetensors.index.json").read_text())
    needed = {file for name, file in files["weight_map"].items() if ".layers.2." in name}
    assert files["weight_map"]["model.embed_tokens.weight"] not in needed
    for path in (tmp_path / "m").iterdir():
        if path.name not in (*needed, "config.json", "model.safetensors.index.json"):
            path.unlink()
    assert load(tmp_path / "m", range(2, 3)).layers == range(2, 3)
    with pytest.raises(ConfigError, match="cannot be read"):
        load(tmp_path / "m", range(1, 4))
    with pytest.raises(ConfigError, match="only the layers 0-3"):
        load(tmp_path / "m", range(2, 5))
    with pytest.raises(ConfigError, match="there is no folder"):
        load(tmp_path / "absent", range(1))
    (tmp_path / "m/config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ConfigError, match="is a gpt2 model"):
        load(tmp_path / "m", range(1))


async def test_prefill_overlaps_on_the_nodes_within_the_bytes_in_flight(tiny):
    release = asyncio.Event()

    async def hold(headers, body):
        await release.wait()
        return headers, body

    async with route(tiny(), hold, chunk_tokens=4, bytes_in_flight=3 * 4 * WIDTH * 4) as test:
        runner, passed = test.nodes[1].runner, []
        advance = runner.advance
        runner.advance = lambda session, position, tensor: passed.append(position) or advance(session, position, tensor)
        running = asyncio.create_task(test.chat(max_tokens=1))
        await until(lambda: len(passed) >= 3 and test.relay.seen)
        await test.nodes[0].runner.compute(int)
        await runner.compute(int)
        assert (passed, len(test.relay.seen)) == ([0, 4, 8], 1)
        release.set()
        total = -(-(await running).usage.prompt_tokens // 4)
    numbers = [(int(h["x-meshnet-chunk-index"]), int(h["x-meshnet-chunk-total"])) for h in test.relay.seen]
    assert numbers == [(index, total) for index in range(total)]
    assert total > 6


async def test_streams_stops_and_sampling(tiny):
    async def text(**fields):
        return (await test.chat(**fields)).choices[0].message.content

    async with route(tiny()) as test:
        greedy = await test.chat()
        whole = greedy.choices[0].message.content
        stream = await test.chat(stream=True, stream_options={"include_usage": True})
        *deltas, last = [chunk async for chunk in stream]
        assert ("".join(chunk.choices[0].delta.content or "" for chunk in deltas), last.usage) == (whole, greedy.usage)
        assert len(deltas) > 6

        stop = whole[15:28]
        stopped = await test.chat(stop=["never said", stop])
        assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (whole[:15], "stop")
        assert stopped.usage.completion_tokens < 12

        seeded = await asyncio.gather(*(text(temperature=1, seed=seed) for seed in (1, 1, 2)))
        assert whole != seeded[0] == seeded[1] != seeded[2]
        assert await text(temperature=1, top_p=0) == await text(temperature=1, extra_body={"top_k": 1}) == whole
        parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
        assert await text(messages=parts) == whole


def test_the_sampler_keeps_to_the_nucleus_and_applies_penalties():
    import torch
    from llmgate_mesh.node.sampling import Sampler

    def draws(count, **fields):
        sampler = Sampler(ChatRequest("m", [], seed=0, **fields))
        return [sampler.choose(torch.tensor([0.15, 0.5, 0.05, 0.3]).log()) for _ in range(count)]

    assert [set(draws(200, **f)) for f in ({}, {"top_p": 0.7}, {"top_k": 3})] == [{0, 1, 2, 3}, {1, 3}, {0, 1, 3}]
    assert draws(4, temperature=0, presence_penalty=1) == [1, 3, 1, 1]
    assert draws(4, temperature=0, frequency_penalty=1) == [1, 3, 1, 0]


async def test_what_a_node_cannot_serve_is_refused_by_name(tiny):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    async with route(tiny(), context=64) as test:
        for fields, status, words in (
            ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "does not support `tools`"),
            ({"messages": [{"role": "assistant", "tool_calls": [{"id": "t"}]}]}, 400, "does not support `tool_calls`"),
            ({"extra_body": {"grammar": 'root ::= "yes"'}}, 400, "does not support `grammar`"),
            ({"messages": image}, 400, "image_url"),
            ({"messages": []}, 400, "messages"),
            ({"temperature": -1}, 400, "temperature"),
            ({"messages": [{"role": "user", "content": "word " * 64}]}, 400, "no room in the context of 64"),
            ({"model": "other"}, 404, "serves only 'sim'"),
            ({"extra_headers": {}}, 404, "it ends at layer 0"),
            ({"extra_headers": {"x-meshnet-route": json.dumps(test.shards[2:])}}, 404, "needs layer 1 next"),
            ({"extra_headers": {"authorization": "Bearer another-mesh"}}, 401, "its own mesh"),
        ):
            with pytest.raises(openai.APIStatusError, match=words) as raised:
                await test.chat(**fields)
            assert raised.value.status_code == status
        assert (await test.chat(max_tokens=1000)).usage.total_tokens == 64


async def test_forward_checks_everything_before_it_computes(tiny):
    envelope = Envelope((1, 2, WIDTH), "float16", "s", 0, 1, 1)
    async with route(tiny(), context=64, sessions=1, expiry=1) as test:
        async with loopback_client(test.sockets[1].url, headers=bearer(KEY) | envelope.headers) as client:
            for status, size, headers in (
                (401, envelope.size, {"authorization": ""}),
                (400, envelope.size - 1, {}),
                (413, 100_000, {}),
                (400, envelope.size, {"x-meshnet-wire": "1"}),
                (400, envelope.size, {"x-meshnet-encoding": "zstd"}),
                (400, envelope.size, {"x-meshnet-shape": f"1,1,{2 * WIDTH}"}),
                (413, 1, {"x-meshnet-shape": f"1,999999999,{WIDTH}", "x-meshnet-encoding": "zstd"}),
                (404, envelope.size, {"x-meshnet-model": "other"}),
                (409, envelope.size, {"x-meshnet-layers": "1-3"}),
                (409, envelope.size, {"x-meshnet-position": "5"}),
            ):
                reply = await client.post("/forward", content=bytes(size), headers=headers)
                assert (reply.status_code, test.sessions()) == (status, [0, 0, 0]), headers
            reply = await client.post("/forward", content=bytes(envelope.size))
            assert envelope.read_answer(reply.headers, reply.content).dtype == "float16"
            cache = weakref.ref(test.nodes[1].runner.sessions.extend(envelope.session, 2, 0))
            await until(lambda: cache() is None)  # Nobody closed it, so it expired.
            assert test.sessions() == [0, 0, 0]


CORRUPTIONS = {
    "X-Meshnet-Session": lambda headers, body: (headers | {"x-meshnet-session": "other"}, body),
    "X-Meshnet-Dtype": lambda headers, body: (headers | {"x-meshnet-dtype": "bfloat16"}, body[: len(body) // 2]),
    "bytes, but its shape": lambda headers, body: (headers, body[:-4]),
    "is larger than": lambda headers, body: (headers, body * 10),
    "not finite": lambda headers, body: (headers, b"\xff" * len(body)),
}


@pytest.mark.parametrize("words", CORRUPTIONS)
async def test_a_wrong_answer_fails_the_route_before_any_event(words, tiny):
    async def corrupt(headers, body):
        return CORRUPTIONS[words](headers, body)

    async with route(tiny(), corrupt, chunk_tokens=16) as test:
        with pytest.raises(openai.InternalServerError, match=words):
            await test.chat(stream=True)


async def test_a_lost_cache_ends_a_stream_with_an_error(tiny):
    async def forget(headers, body):
        if len(test.relay.seen) == 3:
            test.nodes[1].runner.sessions.close(headers["x-meshnet-session"])
        return headers, body

    async with route(tiny(), forget) as test:
        stream = await test.chat(stream=True)
        with pytest.raises(openai.APIError, match=r"layers 1-2 failed.*it expired, or the node restarted"):
            [chunk async for chunk in stream]


async def test_a_first_node_connects_to_no_hop_outside_its_networks(tiny):
    async with route(tiny(), networks=["127.0.0.2"]) as test:
        with pytest.raises(openai.InternalServerError, match="outside `networks`"):
            await test.chat()
        assert test.sockets[1].connections == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_frees_every_node_and_a_full_node_is_busy(stream, tiny):
    async def call():
        async for _ in await test.chat(max_tokens=2000, stream=stream):
            pass

    async with route(tiny(), sessions=1) as test:
        running = asyncio.create_task(call())
        await until(lambda: len(test.relay.seen) > 2)
        with pytest.raises(openai.InternalServerError, match=r"503.*--sessions"):
            await test.chat()
        running.cancel()
        await asyncio.wait([running])
        await until(lambda: not any(test.sessions()))
        assert len(test.relay.seen) < 1000


async def test_the_gateway_serves_several_choices_from_nodes_that_make_one(tiny):
    async with route(tiny()) as nodes, gateway_with(mesh(routes=[{"model": "sim", "nodes": nodes.shards}])) as test:
        reply = await test.chat(n=3, seed=1, max_tokens=4)
        assert len({choice["message"]["content"] for choice in reply.json()["choices"]}) == 3
