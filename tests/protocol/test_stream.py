import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgate.protocol import ANTHROPIC, LLAMA, OLLAMA, OPENAI, Event
from llmgate.protocol.events import EventTooLargeError, Framer, LineFramer
from llmgate.protocol.stream import EventReader
from llmgate.protocol.template import TemplateReader


def chat(text, index=0, finish=None, usage=None):
    choices = [{"index": index, "delta": {"content": text}, "finish_reason": finish}]
    return Event.sse({"id": "c", "model": "theirs", "choices": choices, "usage": usage}).raw


def block(text):
    return Event.sse({"type": "content_block_delta", "delta": {"text": text}}, "content_block_delta").raw


def line(text, done=False):
    return Event.line({"model": "theirs", "message": {"content": text}, "done": done}).raw


def piece(text, stop=False):
    return Event.sse({"content": text, "stop": stop}).raw


ERROR = Event.sse({"error": {"message": "no", "content": "x"}}).raw
USAGE = {"prompt_tokens": 3, "completion_tokens": 4}
# Each dialect's delta, and the other things that may come between two of them.
DIALECTS = {
    OPENAI: (
        chat,
        [chat("x", 1), chat("x", 0, "stop"), chat("x", usage=USAGE), ERROR, b"data: [DONE]\n\n", b": a\n\n"],
    ),
    ANTHROPIC: (block, [Event.sse({"type": "message_stop"}, "message_stop").raw, b"event: error\ndata: x\n\n"]),
    OLLAMA: (line, [line("x", done=True), b"\n"]),
    LLAMA: (piece, [piece("x", stop=True), ERROR]),
}
texts = st.sampled_from(["a", " word", "한", "", "\n", '"', "\\", '","error":"x', "data: [DONE]"])


def read(dialect, chunks, *, repeats, limit=1000, **options):
    meter, events, repeated = dialect.meter(), [], 0
    reader = (TemplateReader if repeats else EventReader)(
        (LineFramer if dialect is OLLAMA else Framer)(limit), meter, dialect, *options.values()
    )
    for chunk in filter(None, chunks):
        if meter.ended or meter.error:
            break
        fed = reader.feed(chunk)
        repeated += isinstance(fed, tuple)  # Parsing gives a list.
        events += fed
    return events, repr(meter), repeated


@given(st.sampled_from(list(DIALECTS)), st.sampled_from(["", "ours"]), st.booleans(), st.data())
def test_a_template_gives_what_parsing_would(dialect, model, hides_usage, data):
    delta, others = DIALECTS[dialect]
    whole = texts.map(delta) | texts.map(delta) | st.sampled_from(others)
    # A text as a careless server might write it, with no escapes.
    careless = st.sampled_from([b"\n\n", b"\r", b'"', b"\n\ndata: 1", rb'\\","error":"x']).map(
        lambda raw: delta("@").replace(b"@", raw)
    )
    chunks = st.tuples(whole) | st.tuples(whole, whole).map(lambda two: (b"".join(two),)) | st.tuples(careless)
    chunks |= st.tuples(whole, st.integers(1, 60)).map(lambda cut: (cut[0][: cut[1]], cut[0][cut[1] :]))
    chunks |= st.tuples(st.sampled_from([b"data: ", b"event: error\n"]), whole)
    stream = [delta("first"), *(chunk for some in data.draw(st.lists(chunks, max_size=20)) for chunk in some)]
    options = {"model": model, "hides_usage": hides_usage and dialect is OPENAI}
    assert read(dialect, stream, repeats=True, **options)[:2] == read(dialect, stream, repeats=False, **options)[:2]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_deltas_that_differ_only_in_their_text_are_parsed_once(dialect):
    delta, _ = DIALECTS[dialect]
    events, _, repeated = read(dialect, [delta(f'"word {n}\n') for n in range(20)], repeats=True, model="m")
    assert (repeated, len(events), events[-1].json().get("model", "m")) == (19, 20, "m")
    assert "word 19\\n" in json.dumps(events[-1].json())


def test_a_repeated_delta_is_held_to_the_limit():
    with pytest.raises(EventTooLargeError):
        read(OPENAI, [chat("a"), chat("a" * 1000)], repeats=True)
