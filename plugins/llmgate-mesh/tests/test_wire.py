import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from llmgate_mesh.wire import ITEM_BYTES, Envelope, Tensor, WireError

SENT = Envelope((1, 2, 4), "float32", "s-1", 1, 3, 2)
ZSTD = Envelope((1, 2, 4), "float32", "s-1", 1, 3, 2, compressed=True)


def test_the_headers():
    assert ZSTD.headers == {
        "content-type": "application/octet-stream",
        "x-meshnet-wire": "2",
        "x-meshnet-shape": "1,2,4",
        "x-meshnet-dtype": "float32",
        "x-meshnet-session": "s-1",
        "x-meshnet-chunk-index": "1",
        "x-meshnet-chunk-total": "3",
        "x-meshnet-hop-index": "2",
        "x-meshnet-encoding": "zstd",
    }


@given(st.integers(1, 9), st.integers(1, 40), st.sampled_from(list(ITEM_BYTES)), st.booleans(), st.data())
def test_a_tensor_survives_the_wire(tokens, width, dtype, compressed, data):
    envelope = Envelope((1, tokens, width), dtype, "s", 0, 1, 1, compressed)
    tensor = Tensor(envelope.shape, dtype, data.draw(st.binary(min_size=envelope.size, max_size=envelope.size)))
    body = envelope.pack(tensor)
    assert len(body) <= envelope.body_limit
    assert Envelope.parse(envelope.headers).unpack(body) == envelope.read_answer(envelope.headers, body) == tensor


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("Wire", value) for value in ("1", "", "22")),
        *(("Shape", value) for value in ("2,2,4", "1,2", "1,-2,4", "1,0,4", "1,2,4,1", "1,2," + "9" * 5000)),
        *(("Dtype", value) for value in ("float64", "pickle", "")),
        *(("Session", value) for value in ("", "../x", "s" * 129)),
        *(("Chunk-Index", value) for value in ("3", "-1", "\u0661")),
        ("Chunk-Total", "x"),
        ("Hop-Index", ""),
        ("Encoding", "gzip"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_header_is_named(name, value):
    with pytest.raises(WireError, match=f"X-Meshnet-{name} "):
        Envelope.parse(SENT.headers | {f"x-meshnet-{name.lower()}": value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("Session", "s-2"), ("Chunk-Index", "0"), ("Chunk-Total", "4"), ("Shape", "1,4,2"), ("Dtype", "float16")],
)
def test_an_answer_must_repeat_what_was_sent(name, value):
    key = f"x-meshnet-{name.lower()}"
    for headers in (SENT.headers | {key: value}, {k: v for k, v in SENT.headers.items() if k != key}):
        with pytest.raises(WireError, match=f"X-Meshnet-{name} "):
            SENT.read_answer(headers, bytes(32))


@pytest.mark.parametrize("size", [0, 31, 33])
def test_the_length_must_match(size):
    unsized = zstandard.ZstdCompressor(write_content_size=False)
    for envelope, pack in ((SENT, bytes), (ZSTD, zstandard.compress), (ZSTD, unsized.compress)):
        assert envelope.unpack(pack(bytes(32))).data == bytes(32)
        with pytest.raises(WireError, match="32"):
            envelope.read_answer(envelope.headers, pack(bytes(size)))


@pytest.mark.parametrize(
    "body", [b"", b"not zstd", zstandard.compress(bytes(32))[:-1], zstandard.compress(bytes(32)) * 2]
)
def test_a_body_must_be_one_whole_frame(body):
    with pytest.raises(WireError):
        ZSTD.unpack(body)


@pytest.mark.parametrize("states_its_size", [True, False])
def test_a_frame_that_holds_too_much_is_not_decompressed(states_its_size):
    body = zstandard.ZstdCompressor(write_content_size=states_its_size).compress(bytes(50_000_000))
    tracemalloc.start()
    try:
        with pytest.raises(WireError):
            ZSTD.unpack(body)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
