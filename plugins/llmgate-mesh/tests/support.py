import contextlib
import tempfile
from types import SimpleNamespace

import msgspec
import openai
from llmgate_mesh.tracker.app import Tracker
from llmgate_mesh.tracker.config import TrackerConfig
from starlette.requests import Request
from starlette.responses import Response

from llmgate import Gateway
from llmgate.testing import Recorder, Rig, SimulatedServer, loopback_client, serve

KEY = "the-key-of-the-mesh"
LOOPBACK = ["127.0.0.1/32"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADMIN = {"use": "auth", "keys": [{"name": "root", "key": "admin-key", "admin": True}]}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def mesh(**options):
    return {"use": "mesh", "models": ["sim"], "networks": LOOPBACK, "key": KEY, "interval": 0.05} | options


def names(test):
    return {backend.name for backend in test.gateway.pool}


@contextlib.asynccontextmanager
async def serving_gateway(gateway, records=()):
    async with serve(gateway) as front, loopback_client(front.url, headers=bearer("admin-key")) as client:
        yield Rig(gateway, front.url, client, [], [], records)


@contextlib.asynccontextmanager
async def gateway_with(*plugins, backends=(), **settings):
    recorder = Recorder()
    with tempfile.TemporaryDirectory() as folder:
        gateway = Gateway(backends, [*plugins, recorder], open=True, **{"directory": folder} | settings)
        async with serving_gateway(gateway, recorder.records) as test:
            yield test


class Clock:
    now = 0

    def __call__(self):
        return self.now


@contextlib.asynccontextmanager
async def running_tracker(*ids, layers=30, **members):
    """A tracker that has been up for a while, and whose clock moves only when told. A keyword sets a node's options."""
    nodes = [{"id": id, "token": f"token-{id}", "wallet": f"wallet-{id}", **members.get(id, {})} for id in ids]
    config = msgspec.convert({"key": KEY, "models": {"sim": layers, "org/other": 4}, "nodes": nodes}, TrackerConfig)
    clock = Clock()
    tracker = Tracker(config, clock)
    clock.now = 1000
    async with serve(tracker.app) as socket, loopback_client(socket.url, headers=bearer(KEY)) as client:

        async def register(id, endpoint, first, last, model="sim", **more):
            body = {"endpoint": endpoint, "model": model, "shard_start": first, "shard_end": last, **more}
            return await client.post("/v1/nodes", json=body, headers=bearer(f"token-{id}"))

        async def leave(id):
            return await client.delete("/v1/nodes", headers=bearer(f"token-{id}"))

        yield SimpleNamespace(
            url=socket.url, socket=socket, client=client, clock=clock, config=config, register=register, leave=leave
        )


@contextlib.asynccontextmanager
async def simulated_mesh(shards, **members):
    """A real tracker, and a simulated server in the place of each node. A route's first one gives its answers."""
    async with contextlib.AsyncExitStack() as stack:
        tracker = await stack.enter_async_context(running_tracker(*shards, **members))
        tracker.servers = {id: SimulatedServer(api_key=KEY, answer="Fine.") for id in shards}
        tracker.sockets = {}
        for id, layers in shards.items():
            socket = tracker.sockets[id] = await stack.enter_async_context(serve(tracker.servers[id], lifespan="off"))
            (await tracker.register(id, socket.url, *layers)).raise_for_status()
        yield tracker


class Relay:
    """Stands in front of a node, and lets a test see or corrupt what `/forward` carries."""

    def __init__(self, url, corrupt=None):
        self.url, self.corrupt = url, corrupt
        self.seen = []

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        async with loopback_client(self.url) as client:
            answer = await client.request(
                request.method, request.url.path, headers=dict(request.headers), content=await request.body()
            )
        headers, body = {k: v for k, v in answer.headers.items() if k.startswith("x-meshnet")}, answer.content
        if request.url.path == "/forward":
            self.seen.append(request.headers)
            if self.corrupt:
                headers, body = await self.corrupt(headers, body)
        await Response(body, answer.status_code, headers)(scope, receive, send)


def sdk(url, key="admin-key"):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def unsplit(source, messages, most, dtype="float32"):
    """What transformers makes of a chat by itself: the text, and the tokens of the prompt and of the answer."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    tokens = model.generate(**prompt, max_new_tokens=most, do_sample=False)[0, length:]
    return tokenizer.decode(tokens, skip_special_tokens=True), length, len(tokens)


def text_and_usage(completion):
    return completion.choices[0].message.content, completion.usage.prompt_tokens, completion.usage.completion_tokens
