import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llmgate_batch.batches.jsonl import InputLine, read_lines
from llmgate_batch.batches.objects import Problem
from llmgate_batch.batches.ordering import sort_key

from .jobs import CHAT, jsonl, request

REQUESTS = [request("é", "Un café à 3 €"), request("b", "“two”\nlines")]
TEXT = jsonl(REQUESTS).decode()


def read(folder, content, longest=1000):
    (folder / "input").write_bytes(content)
    return list(read_lines(folder / "input", CHAT, longest))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n", " \n\n\t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_however_it_was_saved(encoding, ending, tmp_path):
    for text in (TEXT, TEXT.rstrip(), f"\n{TEXT}\x1a"):
        lines = read(tmp_path, text.replace("\n", ending).encode(encoding))
        assert [(line.custom_id, json.loads(line.body)) for line in lines] == [
            (r["custom_id"], r["body"]) for r in REQUESTS
        ]


def test_joined_files_separators_in_text_and_what_python_writes(tmp_path):
    odd = request("c", "a\u2028b\x85c", temperature=float("nan"), seed=2**63, stream=True, stream_options={})
    halved = json.dumps({"custom_id": "d", "url": "chat/completions/", "body": request("d", "cut \ud83d")["body"]})
    lines = read(tmp_path, TEXT.encode("utf-8-sig") + jsonl([odd]).decode().encode("utf-8-sig") + halved.encode())
    assert [line.number for line in lines] == [1, 2, 3, 4]
    assert json.loads(lines[2].body) == request("c", "a\u2028b\x85c", temperature=None, seed=2**63)["body"]
    assert json.loads(lines[3].body)["messages"][0]["content"] == "cut \ufffd"


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (b'{"custom_id": "a",', "invalid_json_line", "column 19"),
        (b"[{}, {}]", "invalid_json_line", "one whole request on each line"),
        (b"[" * 900, "invalid_json_line", "not JSON"),
        ('{"a": "é'.encode() + b'\xff"}', "invalid_encoding", "Save the file as UTF-8"),
        (b"x" * 2500, "line_too_long", "limits.body_bytes"),
        ({"custom_id": 7}, "invalid_custom_id", "in quotes"),
        ({"custom_id": ""}, "invalid_custom_id", "`custom_id`"),
        ({"method": "GET"}, "invalid_method", "POST"),
        ({"url": "/admin/reload"}, "invalid_url", "'/admin/reload', but the batch is for /v1/chat/completions"),
        ({"body": "{}"}, "invalid_body", "JSON object"),
        ({"body": {"model": ["sim"]}}, "invalid_body", "`model`"),
    ],
)
def test_a_bad_line_is_named_by_the_number_that_an_editor_shows(line, code, words, tmp_path):
    bad = line if isinstance(line, bytes) else json.dumps(request("x") | line).encode()
    *_, problem, after = read(tmp_path, jsonl(REQUESTS) + b"\r\n" + bad + b"\n" + jsonl([request("z")]))
    assert (problem.code, problem.line, after.number) == (code, 4, 5)
    assert problem.message.startswith("Line 4 ")
    assert words in problem.message


@given(st.binary(max_size=60), st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b'{"custom_id":"a","body":']))
def test_no_bytes_crash_the_reader(tmp_path_factory, noise, start):
    for item in read(tmp_path_factory.getbasetemp(), start + noise):
        assert isinstance(item, InputLine) or (isinstance(item, Problem) and item.message.encode())


@given(st.permutations([(model, topic, n) for model in "ab" for topic in range(3) for n in range(3)]))
def test_lines_with_a_model_and_a_long_prefix_in_common_sort_together(cases):
    def body(model, topic, number):
        system = {"role": "system", "content": "The same rules for all. " * 500}
        asked = {"role": "user", "content": f"Document {topic}. " * 400 + f"Question {number}?"}
        return {"seed": number, "messages": [system, asked], "model": model}

    ordered = sorted(cases, key=lambda case: sort_key(body(*case)))
    assert [len({case[:2] for case in ordered[start : start + 3]}) for start in range(0, 18, 3)] == [1] * 6
    assert len({model for model, _, _ in ordered[:9]}) == 1


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("привет", "cp1251"), ("日本語", "shift_jis")])
def test_a_code_page_is_not_guessed(text, encoding, tmp_path):
    before, problem = read(tmp_path, jsonl([request(0, "plain"), request(1, text)]).decode().encode(encoding))
    assert before.custom_id == "0"
    assert problem == Problem("invalid_encoding", "Line 2 is not valid UTF-8. Save the file as UTF-8.", line=2)


@pytest.mark.parametrize(
    ("encoding", "unit"),
    [
        ("utf-16", b"\x3d\xd8"),
        ("utf-16-le", b"\x00\xdc"),
        ("utf-16-be", b"\xd8\x3d"),
        ("utf-32", b"\x00\x00\x11\x00"),
        ("utf-32-be", b"\x00\x00\xd8\x3d"),
    ],
)
def test_a_broken_unit_is_named_and_not_replaced(encoding, unit, tmp_path):
    text = jsonl([request(0, "a real \ufffd"), request(1, "cut §"), request(2)]).decode()
    before, problem, after = read(tmp_path, text.encode(encoding).replace("§".encode(encoding)[-len(unit) :], unit))
    assert (before.custom_id, after.custom_id) == ("0", "2")
    message = f"Line 2 is not valid {encoding[:6].upper()}. Save the file as UTF-8."
    assert problem == Problem("invalid_encoding", message, line=2)
