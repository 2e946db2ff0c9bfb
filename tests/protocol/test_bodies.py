import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import UNSET

from llmgate import GatewayError
from llmgate.protocol import ANTHROPIC, OPENAI, jsontext, nesting
from llmgate.protocol.body import JsonBody
from llmgate.protocol.form import FormBody

tricky = st.text() | st.sampled_from(['"model":"x"', "\\", '\\"', "[[[", "]}", ","])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | tricky,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky | st.just("model"), inner, max_size=3),
    max_leaves=10,
)
others = st.dictionaries(tricky.map("_{}".format), values, max_size=4)
styles = st.fixed_dictionaries(
    {
        "indent": st.sampled_from([None, 2, "\t"]),
        "ensure_ascii": st.booleans(),
        "separators": st.sampled_from([(",", ":"), (" , ", " : ")]),
    }
)


@given(others, others, styles, st.text())
def test_a_rewrite_changes_nothing_but_the_model(before, after, style, name):
    raw = json.dumps({**before, "model": "\x01old\x01", **after}, **style).encode()
    edited = JsonBody.parse(raw, 200).edited({"model": name})
    assert edited.raw == raw.replace(b'"\\u0001old\\u0001"', jsontext.encode(name))


@given(others, styles, st.data())
def test_fields_can_be_added_and_removed_anywhere(fields, style, data):
    gone = data.draw(st.sets(st.sampled_from([*fields, "absent"])))
    added = data.draw(st.dictionaries(st.sampled_from(["n", "seed"]), st.integers()))
    edited = JsonBody.parse(json.dumps(fields, **style).encode(), 200).edited(dict.fromkeys(gone, UNSET) | added)
    assert list(json.loads(edited.raw).items()) == [
        *((k, v) for k, v in fields.items() if k not in gone),
        *added.items(),
    ]


@given(others, styles, st.data())
def test_a_large_body_that_we_wrote_has_the_fields_that_reading_it_would_find(fields, style, data):
    raw = json.dumps({"same": 1, **fields, "large": "x" * 20_000}, **style).encode()[:-1] + b',"same":[2]}'
    changes = st.dictionaries(st.sampled_from([*fields, "same", "new", 'o"dd']), values | st.just(UNSET))
    for body in (JsonBody.parse(raw, 200), JsonBody.of(json.loads(raw))):
        for _ in range(2):
            body = body.edited(data.draw(changes))
            assert {name: body.get(name) for name in body.names()} == json.loads(body.raw)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth, inner), default=0)


@given(values, st.integers(1, 5), st.sampled_from([0, 20_000, 1_100_000]), st.integers(0, 40))
def test_nesting_is_measured_exactly_at_every_size(value, limit, padding, shift):
    # The largest size is scanned in pieces, so the value is put across the edge of one.
    document = {"pad": " " * max(min(padding, 262_144 - 20 - shift), 0), "value": value, "rest": " " * padding}
    assert nesting.deeper_than(json.dumps(document).encode(), limit) == (depth(document) > limit)


@given(values, st.integers(1, 7), st.sampled_from(["message", "item", "field", "object"]), styles)
def test_nesting_is_measured_exactly_around_long_messages(value, limit, place, style):
    messages = [{"role": "user", "content": '[{"' * 8000}]
    messages += {"message": [{"content": value}], "item": [value]}.get(place, [])
    document = {"messages": {"all": messages} if place == "object" else messages, "other": place == "field" and value}
    try:
        JsonBody.parse(json.dumps(document, **style).encode(), limit)
        refusal = None
    except GatewayError as error:
        refusal = error.code
    assert refusal == ("limit_exceeded" if depth(document) > limit else None)


@pytest.mark.parametrize("size", [1, 20_000])
def test_a_list_of_objects_gives_each_values_own_bytes(size):
    body = JsonBody.parse(b'{"a": [{"b": "%b", "c": [1, 2]}, {}], "d": [{}, 1], "e": "x"}' % (b"x" * size), 200)
    found = [{name: bytes(value) for name, value in item.items()} for item in body.objects("a")]
    assert found == [{"b": b'"%b"' % (b"x" * size), "c": b"[1, 2]"}, {}]
    assert [body.objects(name) for name in "def"] == [None] * 3


@pytest.mark.parametrize("padding", [0, 20_000])
def test_a_repeated_field_hides_no_nesting(padding):
    with pytest.raises(GatewayError, match="nests deeper"):
        JsonBody.parse(b'{"x":[[[[]]]],"x":1,"pad":"%b"}' % (b" " * padding), 4)


@pytest.mark.parametrize("messages", [[{"a": 1}] * 100_000, [{"content": "x" * 380}] * 2000, [{"k" * 500_000: 1}]])
def test_a_body_keeps_little_more_than_its_bytes(messages):
    raw = json.dumps({"messages": messages}).encode()
    tracemalloc.start()
    body = JsonBody.parse(raw, 200)
    assert len(body.objects("messages")) == len(messages)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < len(raw) / 10


@pytest.mark.parametrize(
    "raw",
    [
        b'{"model":"a","model":"b"}',
        b'{"model":"a","Model":"b"}',
        b'{"mod\\u0065l":"a","model":"b"}',
        b'{"MODEL":"a"}',
        b'{"model":"a","n":1,"n":200}',
        '{"model":"a","\u017ftream":true}'.encode(),
    ],
)
def test_a_guarded_field_named_twice_or_in_another_case_is_refused(raw):
    with pytest.raises(GatewayError, match="only once, in lower case"):
        JsonBody.parse(raw, 200)


def test_other_fields_may_repeat():
    assert JsonBody.parse(b'{"a":1,"model":"x","a":2}', 200).edited({"model": "y"}).raw == b'{"a":1,"model":"y","a":2}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_is_read_however_it_was_encoded(encoding):
    assert JsonBody.parse('{"model":"café €"}'.encode(encoding), 200).get("model") == "café €"


def test_half_a_surrogate_pair_becomes_the_replacement_character():
    body = JsonBody.parse(rb'{"a":"\ud83d \ud83d\ude42 \\ud83d \ude42"}', 200)
    assert body.get("a") == "\ufffd 🙂 \\ud83d \ufffd"


def test_millions_of_fields_are_refused():
    with pytest.raises(GatewayError, match="more than 10000 fields"):
        JsonBody.parse(b"{" + b'"a":0,' * 1_000_000 + b'"a":0}', 200)


def test_only_a_replys_own_model_is_renamed():
    reply = b'{"content":[{"input":{"model":"x"}}], "model" : "x","text":"\\"model\\":\\"x\\""}'
    assert OPENAI.rename(reply, "y") == reply.replace(b'"model" : "x"', b'"model" : "y"')
    assert ANTHROPIC.rename(b'{"message":{"model":"x"}}', "y") == b'{"message":{"model":"y"}}'


def form(*parts):
    head = b'--B\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(head % part for part in parts) + b"--B--\r\n"


@given(st.binary().filter(lambda audio: b"--B" not in audio))
def test_a_form_changes_in_nothing_but_its_model(audio):
    parts = [(b"file", audio), (b"g[]", b"word"), (b"g[]", b"")]
    body = FormBody(form(*parts, (b"model", b"local/x")), b'multipart/form-data; boundary="B"')
    assert body.get("model") == "local/x"
    assert body.edited({"model": "x"}).raw == form(*parts, (b"model", b"x"))


@pytest.mark.parametrize(
    "raw",
    [
        form((b"model", b"a"), (b"model", b"b")),
        form((b"model", b"a"))[:-9],
        form((b"model", b"a")) + form((b"model", b"b")),
        form((b"file", b'x\n--B\nContent-Disposition: form-data; name="model"\n\nb')),
        form(*[(b"x", b"")] * 1001),
        b"nothing",
        form((b'x"; name="model', b"a")),
        form((b"x\"; name*=utf-8''model; y=\"", b"a")),
        form((b'x"\r\nContent-Disposition: form-data; name="model', b"a")),
    ],
)
def test_a_form_that_servers_could_read_differently_is_refused(raw):
    with pytest.raises(GatewayError) as caught:
        FormBody(raw, b"multipart/form-data; boundary=B")
    assert caught.value.status == 400


@pytest.mark.parametrize("filename", [b"a; name=b.wav", "é.wav".encode("cp1252"), "é.wav".encode(), b";" * 8000])
def test_a_files_name_may_hold_anything(filename):
    raw = form((b'file"; filename="%b' % filename, b"audio"), (b"model", b"m"))
    body = FormBody(raw, b"multipart/form-data; boundary=B")
    assert (body.get("file"), body.get("model")) == ("audio", "m")


@pytest.mark.parametrize("boundary", [b"----=_Part_1.2", b"a/b+c==", b"a:b"])
def test_a_boundary_and_a_name_need_no_quotes(boundary):
    raw = form((b"g[]", b"word")).replace(b"--B", b"--" + boundary).replace(b'"', b"")
    assert FormBody(raw, b"multipart/form-data; boundary=%b; charset=utf-8" % boundary).get("g[]") == "word"


@pytest.mark.parametrize("filler", ['"' + "[x" * 2**20 + '"', ",".join("0" * 2**20)], ids=["text", "many values"])
def test_nesting_is_judged_alike_in_large_bodies(filler):
    raw = f"{'[' * 5}{filler}{']' * 5}".encode()
    assert [nesting.deeper_than(raw, limit) for limit in (4, 5)] == [True, False]
