import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgate.protocol import Event, assemble_completion, completion_events
from llmgate.protocol.dialects.chat import CompletionMeter
from llmgate.protocol.events import EventTooLargeError, Framer, LineFramer

texts = st.lists(
    st.text() | st.sampled_from(["data: [DONE]\n\n", "\r\n\r\n", "한국어 🙂", '"error":{}']), min_size=1, max_size=5
)


def fed(framer, stream, cuts):
    edges = [0, *sorted(cut % (len(stream) + 1) for cut in cuts), len(stream)]
    return [event for a, b in itertools.pairwise(edges) if a < b for event in framer.feed(stream[a:b])]


@given(
    texts,
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"data:", b"data: "]),
    st.lists(st.integers(0)),
    st.booleans(),
)
def test_any_split_of_a_stream_gives_the_same_events(texts, newline, field, cuts, named):
    payloads = [json.dumps({"text": text}, ensure_ascii=False).encode() for text in texts]
    head = b": note" + newline * 2 + b"event: delta" + newline if named else b""
    stream = b"".join(head + field + payload + newline * 2 for payload in payloads)

    whole = Framer(1 << 20).feed(stream)
    assert [event.data for event in whole if event.data is not None] == payloads
    assert fed(Framer(1 << 20), stream, cuts) == whole
    assert fed(Framer(1 << 20), stream, range(len(stream))) == whole
    if newline != b"\r":
        assert b"".join(event.raw for event in whole) == stream


@given(texts, st.lists(st.integers(0)))
def test_any_split_of_json_lines_gives_the_same_events(texts, cuts):
    stream = b"".join(Event.line({"response": text}).raw for text in texts)
    assert [event.json()["response"] for event in fed(LineFramer(1 << 20), stream, cuts)] == texts


@given(texts)
def test_nothing_in_a_models_text_is_taken_for_framing(texts):
    meter = CompletionMeter()
    stream = b"".join(Event.sse({"choices": [{"delta": {"content": text}}]}).raw for text in texts)
    for event in Framer(1 << 20).feed(stream):
        meter.see(event.data)
    assert meter.deltas == len(texts)
    assert meter.ended is False
    assert meter.finished is False
    assert meter.error is None


@pytest.mark.parametrize("framer", [Framer, LineFramer])
def test_an_event_past_the_limit_is_refused_before_it_ends(framer):
    with pytest.raises(EventTooLargeError):
        fed(framer(1000), b"data: " + b"x" * 1000, range(0, 1000, 100))


def test_a_last_event_counts_only_if_it_is_whole():
    for unclosed, expected in ((b"data: [DONE]", [b"[DONE]"]), (b'data: {"a":1}\n', [b'{"a":1}']), (b'data: {"a', [])):
        framer = Framer(1000)
        assert framer.feed(unclosed) == []
        assert [event.data for event in framer.finish()] == expected


def test_a_comment_cannot_become_an_event():
    assert [event.data for event in Framer(1000).feed(Event.comment("a\n\ndata: b").raw)] == [None]


def test_two_tool_calls_at_one_index_stay_two():
    pieces = [
        {"index": 0, "id": "one", "type": "function", "function": {"name": "f", "arguments": '{"a"'}},
        {"index": 0, "function": {"arguments": ":1}"}},
        {"index": 0, "id": "two", "type": "function", "function": {"name": "g", "arguments": ""}},
        {"index": 0, "function": {"arguments": "{}"}},
    ]
    completion = assemble_completion(Event.sse({"choices": [{"delta": {"tool_calls": [p]}}]}) for p in pieces)
    assert [(call["id"], call["function"]) for call in completion["choices"][0]["message"]["tool_calls"]] == [
        ("one", {"name": "f", "arguments": '{"a":1}'}),
        ("two", {"name": "g", "arguments": "{}"}),
    ]


@given(texts)
def test_a_completion_survives_being_streamed(texts):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    choices = [
        {
            "index": i,
            "logprobs": None,
            "finish_reason": "stop",
            "message": {"role": "assistant", "content": text, "tool_calls": [call]},
        }
        for i, text in enumerate(texts)
    ]
    completion = {"id": "x", "object": "chat.completion", "choices": choices, "usage": {"total_tokens": 3}}
    assert assemble_completion(completion_events(completion, include_usage=True)) == completion
