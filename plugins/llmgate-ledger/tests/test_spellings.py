"""However a request spells its cap and its choices, a prepaid caller is charged what the server made."""

import json
import random
import re

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from benchmarks.llama import MODEL, counters, llama_server_path, running_llamas
from llmgate import Backend
from llmgate.testing import SimulatedServer, until
from tests.support import HELLO

BALANCE, UNCAPPED = 24, 300
CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{p}" for p in ("chat/completions", "completions", "responses", "messages")
)
CAPS = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "MAX_TOKENS", "Max_Output_Tokens"]
LLAMA_CAPS = ("n_predict", "max_completion_tokens", "max_tokens")
CHAT_CAPS = ("max_completion_tokens", "max_tokens")
# The fields that each server reads, in the order that they win: for the cap, and for the choices.
READS = {
    "llama.cpp": dict.fromkeys((CHAT, COMPLETIONS, "/completion", "/infill"), (LLAMA_CAPS, ("n_cmpl", "n")))
    | {
        RESPONSES: ((*LLAMA_CAPS[:2], "max_output_tokens", "max_tokens"), ("n_cmpl", "n")),
        MESSAGES: (("max_tokens",), ()),
    },
    "vllm": dict.fromkeys((CHAT, "/invocations"), (CHAT_CAPS, ("n",)))
    | {
        COMPLETIONS: (("max_tokens",), ("n",)),
        RESPONSES: (("max_output_tokens",), ()),
        MESSAGES: (("max_tokens",), ()),
    },
    "ollama": dict.fromkeys((CHAT, COMPLETIONS, MESSAGES), (("max_tokens",), ()))
    | dict.fromkeys(("/api/chat", "/api/generate"), (("num_predict",), ()))
    | {RESPONSES: (("max_output_tokens",), ())},
}
READS["sglang"] = READS["vllm"] | {"/generate": (("max_new_tokens",), ("n",))}
READS["openai"] = {path: READS["vllm"][path] for path in (CHAT, COMPLETIONS, RESPONSES)}
HOLDERS = {"/generate": "sampling_params", "/api/chat": "options", "/api/generate": "options"}


def spelled(rng, path):
    def settings(caps):
        values = [1, 2, 5, 9, 200, 200, 3.0, 200.0, "4", "200", 0, -1, None]
        chosen = {name: rng.choice(values) for name in rng.sample(caps, rng.randint(0, min(3, len(caps))))}
        return chosen | dict.fromkeys(rng.choice([(), (), ("n",), ("n_cmpl",), ("n", "n_cmpl")]), rng.randint(1, 3))

    prompt = rng.choice(["One, two,", "One, two,", ["One,", "Two, three,"]])
    body = {
        COMPLETIONS: {"prompt": prompt},
        "/completion": {"prompt": prompt},
        "/infill": {"input_prefix": "x =", "input_suffix": "y"},
        "/generate": {"text": prompt},
        "/api/generate": {"prompt": "Hi"},
        RESPONSES: {"input": "Hello"},
    }.get(path, {"messages": HELLO})
    if path == "/generate":
        each = [settings(["max_new_tokens"]) for _ in prompt]
        body["sampling_params"] = each if isinstance(prompt, list) and rng.random() < 0.5 else each[0]
    elif path in HOLDERS:
        body["options"] = settings(["num_predict", "NUM_PREDICT"])
    if path == "/completion" and rng.random() < 0.3:
        body["response_fields"] = ["content"]
    return {"model": "sim", "stream": rng.random() < 0.5, "ignore_eos": True} | body | settings(CAPS)


class Reader(SimulatedServer):
    """Makes as many tokens as its kind of server would, and reports them in the route's own way."""

    made = 0

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        if "x-request-id" not in request.headers:
            return await super().__call__(scope, receive, send)
        body, path = await request.json(), request.url.path
        if self.kind == "ollama":  # Go matches a field in any letter case, and the last one wins.
            body = {name.lower(): value for name, value in body.items()}
        prompts = body.get("prompt") or body.get("text")
        held = (body.get(HOLDERS[path]) or {}) if path in HOLDERS else body
        held = held if isinstance(held, list) else [held] * (len(prompts) if isinstance(prompts, list) else 1)
        caps, choices = READS[self.kind][path]
        if path == COMPLETIONS and self.kind == "ollama" and isinstance(prompts, list):
            return await JSONResponse({"error": {"message": "not a string"}}, 400)(scope, receive, send)
        lengths = [self.read(each, caps) or UNCAPPED for each in held for _ in range(self.read(each, choices) or 1)]
        self.made += sum(lengths)
        whole, events = self.replies(path, lengths, body)
        reply = JSONResponse(whole)
        if body["stream"]:
            form, media = ("%s\n", "application/x-ndjson") if "/api/" in path else ("data: %s\n\n", "text/event-stream")
            reply = StreamingResponse([form % json.dumps(event) for event in events], media_type=media)
        return await reply(scope, receive, send)

    def read(self, held, names):
        """pydantic takes a number in a string. llama.cpp passes over a value of the wrong type."""
        values = [held.get(name) for name in names]
        takes = int | float | str if self.kind in ("vllm", "sglang") else int | float
        return next((max(int(value), 0) for value in values if isinstance(value, takes)), 0)

    def replies(self, path, lengths, body):
        numbered, total = list(enumerate(lengths)), sum(lengths)
        timings = [{"index": i, "timings": {"prompt_n": 1, "predicted_n": made}} for i, made in numbered]
        if path in ("/completion", "/infill", "/generate"):
            counts = [{"index": i, "meta_info": {"prompt_tokens": 1, "completion_tokens": n}} for i, n in numbered]
            events = counts if path == "/generate" else [each | {"stop": True} for each in timings]
            if fields := body.get("response_fields"):
                events = [{name: value for name, value in each.items() if name in fields} for each in events]
            return events if events[1:] else events[0], events
        if path.startswith("/api/"):
            return (done := {"done": True, "prompt_eval_count": 1, "eval_count": total}), [done]
        usage = {"input_tokens": 1, "output_tokens": lengths[0] if self.kind == "llama.cpp" else total}
        if path == MESSAGES:
            return {"usage": usage}, [{"type": "message_delta", "usage": usage}, {"type": "message_stop"}]
        if path == RESPONSES:
            each = lengths if self.kind == "llama.cpp" else [total]
            ends = [{"status": "completed", "usage": usage | {"output_tokens": made}} for made in each]
            return ends if ends[1:] else ends[0], [{"type": "response.completed", "response": end} for end in ends]
        usage = {"prompt_tokens": 1, "completion_tokens": usage["output_tokens"]}
        ends = [{"index": index, "text": "", "finish_reason": "length"} for index, _ in numbered]
        events = [{"choices": [end]} for end in ends]
        if self.kind == "llama.cpp":
            events = [event | {"timings": each["timings"]} for event, each in zip(events, timings, strict=True)]
        elif (body.get("stream_options") or {}).get("include_usage"):
            events.append({"choices": [], "usage": usage})
        return {"choices": ends, "usage": usage}, events


async def check_charges(test, path, count, made):
    rng, served = random.Random(path), 0
    for _ in range(count):
        if (balance := (await test.wallet())[0]) < BALANCE:
            await test.fund(int(BALANCE - balance))
        body, before, calls = spelled(rng, path), made(), len(test.records)
        reply = await test.client.post(path, json=body)
        await until(lambda calls=calls: len(test.records) > calls)
        assert reply.status_code < 500 and not re.search(r'data: \{"error', reply.text), (body, reply.text)
        assert BALANCE - (await test.wallet())[0] == made() - before, (body, reply.text[:300])
        served += reply.is_success
    assert served > count / 2


@pytest.mark.parametrize(("kind", "path"), [(kind, path) for kind in READS for path in READS[kind]])
async def test_on_every_kind_of_server_and_every_route(sqlite, kind, path):
    async with sqlite.gateway(server := Reader(kind=kind, slots=8), prepaid=True) as test:
        await check_charges(test, path, 40, lambda: server.made)
    assert sqlite.sql("SELECT sum(waived) FROM ledger_entries") == [(0,)]


@pytest.fixture(scope="module")
def llama():
    if llama_server_path() is None or not MODEL.exists():
        pytest.skip("needs llama-server and a small model: run scripts/get-llama")
    fim = [f"tokenizer.ggml.fim_{name}_token_id=int:{5 + n}" for n, name in enumerate(("pre", "suf", "mid"))]
    with running_llamas(1, "-np", "6", "-c", "4096", "-n", "-1", "--override-kv", ",".join(fim), alias="sim") as (
        server,
    ):
        yield server


@pytest.mark.parametrize("path", READS["llama.cpp"])
async def test_on_real_llama_cpp_by_its_own_counters(sqlite, llama, path):
    async with sqlite.gateway(prepaid=True) as test:
        test.gateway.pool.remove(test.gateway.pool.get("a"))
        backend = test.gateway.pool.add(Backend(llama.url))
        await until(lambda: backend.slots == 6)
        before = counters(llama)["prompt_tokens_total"]
        await check_charges(test, path, 12, lambda: counters(llama)["tokens_predicted_total"])
        ((_, read, cached),) = await test.usage("caller", "input_tokens", "cached_tokens")
    assert read - cached == counters(llama)["prompt_tokens_total"] - before
