"""However a backend cuts its stream, the client gets the answer of the plain call, in a well-formed order."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.faults.mocks import DONE, stream
from tests.translation.asking import ask, tools
from tests.translation.backends import SAYING, Says, anthropic_events, chat_chunks, piece, running, scripted

texts = st.text('ab {}"\\\né😀\u2028', max_size=12)
objects = st.dictionaries(texts, texts | st.integers(0, 9) | st.dictionaries(texts, texts, max_size=1), max_size=2)
arguments = st.builds(json.dumps, objects, ensure_ascii=st.booleans(), indent=st.sampled_from([None, 1])) | st.just("")


@st.composite
def answers(draw):
    named = draw(st.lists(st.tuples(st.sampled_from(["look", "book"]), arguments), max_size=3))
    calls = [(f"call_{number}", name, text) for number, (name, text) in enumerate(named)]
    finish = draw(st.sampled_from(["stop", "tool_calls" if calls else "stop", "length"]))
    if finish == "length" and calls:
        calls = [(call_id, name, text or "{}") for call_id, name, text in calls]
        call_id, name, text = calls.pop()
        calls.append((call_id, name, text[: draw(st.integers(0, len(text) - 1))]))
    return Says(draw(texts), draw(texts), calls, finish)


def cut(draw, whole, most=3):
    edges = sorted(draw(st.lists(st.integers(0, len(whole)), max_size=most)))
    return [whole[start:end] for start, end in itertools.pairwise([0, *edges, len(whole)])]


def chat_events(draw, says):
    """Calls open in their order. After that, their pieces and the text come in any order, several to a chunk."""
    field = draw(st.sampled_from(["reasoning_content", "reasoning"]))
    queues, unopened = (
        [[(field, p) for p in cut(draw, says.reasoning)], [("content", p) for p in cut(draw, says.text)]],
        [],
    )
    for index, (call_id, name, text) in enumerate(says.calls):
        first, *others = cut(draw, text)
        repeated = (name, call_id) if draw(st.booleans()) else ()
        pieces = [piece(index, first, name, call_id), *(piece(index, part, *repeated) for part in others)]
        unopened.append([("tool_calls", [one]) for one in pieces])
    deltas = [{"role": "assistant"}]
    while ready := [queue for queue in (*queues, *unopened[:1]) if queue]:
        queue = ready[draw(st.integers(0, len(ready) - 1))]
        if unopened and queue is unopened[0]:
            queues.append(unopened.pop(0))
        name, value = queue.pop(0)
        deltas += [{}] if draw(st.booleans()) else []
        deltas[-1][name] = deltas[-1][name] + value if name in deltas[-1] else value
    *chunks, ending, usage, _ = chat_chunks(deltas, says.finish)
    if draw(st.booleans()):
        ending["choices"][0]["delta"] = chunks.pop()["choices"][0]["delta"]
    chunks += [ending | {"usage": usage["usage"]}] if draw(st.booleans()) else [ending, usage]
    return [*(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode() for chunk in chunks), DONE]


@pytest.fixture(scope="module", params=["chat", "anthropic"])
def gateway(request):
    with running(scripted(request.param)) as test:
        yield request.param, test


@settings(max_examples=120)
@given(answers(), st.data())
def test_any_chunking_gives_the_answer_of_the_plain_call(gateway, says, data):
    (backend, test), draw = gateway, data.draw
    events = chat_events(draw, says) if backend == "chat" else anthropic_events(says, lambda text: cut(draw, text))
    writes = cut(draw, b"".join(events), most=8)
    test.mock.answer = lambda body: stream(*writes) if body.get("stream") else SAYING[backend](says)(body)
    whole = says.calls[:-1] if says.finish == "length" else says.calls
    calls = [(name, json.loads(text or "{}")) for _, name, text in whole]

    async def check(client):
        plain, streamed = [await ask(test, client, s, tools=tools(client, "look", "book")) for s in (False, True)]
        assert (plain.text, plain.reasoning, plain.calls, plain.tokens) == (says.text, says.reasoning, calls, (100, 7))
        assert streamed == plain
        assert streamed.ids == plain.ids == [call_id for call_id, _, _ in whole]

    for client in ("messages" if backend == "chat" else "chat", "responses", "ollama"):
        test.run(check, client)
