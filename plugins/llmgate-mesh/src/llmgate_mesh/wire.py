"""The format of `POST /forward`: a raw little-endian `[1, seq, hidden]` tensor, described by headers."""

import re
from collections.abc import Mapping
from typing import Self

import zstandard
from msgspec import Struct

VERSION = "2"
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}

_NUMBER = "[0-9]{1,9}"
_FRAMING_BYTES = 4096


class WireError(ValueError):
    pass


class Tensor(Struct, frozen=True):
    shape: tuple[int, int, int]
    dtype: str
    data: bytes


class Envelope(Struct, frozen=True):
    """What the headers say."""

    shape: tuple[int, int, int]
    dtype: str
    session: str
    chunk_index: int
    chunk_total: int
    hop_index: int
    compressed: bool = False

    @classmethod
    def parse(cls, headers: Mapping[str, str]) -> Self:
        """`headers` must be blind to case."""
        _field(headers, "Wire", VERSION, VERSION)
        shape = _field(headers, "Shape", f"1, ?{_NUMBER}, ?{_NUMBER}", "1,seq,hidden")
        _, tokens, width = map(int, shape.split(","))
        envelope = cls(
            (1, tokens, width),
            _field(headers, "Dtype", "|".join(ITEM_BYTES), "float16, bfloat16 or float32"),
            _field(headers, "Session", "[A-Za-z0-9_-]{1,128}", "up to 128 letters, digits, - and _"),
            int(_field(headers, "Chunk-Index", _NUMBER, "a whole number")),
            int(_field(headers, "Chunk-Total", _NUMBER, "a whole number")),
            int(_field(headers, "Hop-Index", _NUMBER, "a whole number")),
            _field(headers, "Encoding", "zstd|identity|", "zstd or identity") == "zstd",
        )
        if not envelope.size:
            raise WireError("X-Meshnet-Shape has a zero in it")
        if envelope.chunk_index >= envelope.chunk_total:
            raise WireError("X-Meshnet-Chunk-Index must be below X-Meshnet-Chunk-Total")
        return envelope

    @property
    def headers(self) -> dict[str, str]:
        return {
            "content-type": "application/octet-stream",
            "x-meshnet-wire": VERSION,
            "x-meshnet-shape": ",".join(map(str, self.shape)),
            "x-meshnet-dtype": self.dtype,
            "x-meshnet-session": self.session,
            "x-meshnet-chunk-index": str(self.chunk_index),
            "x-meshnet-chunk-total": str(self.chunk_total),
            "x-meshnet-hop-index": str(self.hop_index),
        } | ({"x-meshnet-encoding": "zstd"} if self.compressed else {})

    @property
    def size(self) -> int:
        return self.shape[1] * self.shape[2] * ITEM_BYTES[self.dtype]

    @property
    def body_limit(self) -> int:
        """zstd makes what it cannot compress a little larger."""
        return self.size + self.size // 128 + _FRAMING_BYTES

    def pack(self, tensor: Tensor) -> bytes:
        return zstandard.ZstdCompressor(level=1).compress(tensor.data) if self.compressed else tensor.data

    def unpack(self, body: bytes) -> Tensor:
        """Check the shape first: this takes as much memory as the shape asks for, and no more."""
        data = _decompress(body, self.size) if self.compressed else body
        if len(data) != self.size:
            raise WireError(f"the tensor has {len(data)} bytes, but its shape and dtype make {self.size}")
        return Tensor(self.shape, self.dtype, data)

    def read_answer(self, headers: Mapping[str, str], body: bytes) -> Tensor:
        """The tensor that came back for this envelope. An answer need not repeat the wire's version or the hop."""
        given = {name.lower(): value for name, value in headers.items()}
        answer = Envelope.parse({"x-meshnet-wire": VERSION, "x-meshnet-hop-index": str(self.hop_index)} | given)
        for name in ("session", "chunk_index", "chunk_total", "shape", "dtype"):
            if getattr(answer, name) != getattr(self, name):
                raise WireError(f"X-Meshnet-{name.replace('_', '-').title()} is not the one that was sent")
        return answer.unpack(body)


def _field(headers: Mapping[str, str], name: str, pattern: str, expected: str) -> str:
    value = headers.get(f"x-meshnet-{name.lower()}", "")
    if not re.fullmatch(pattern, value):
        raise WireError(f"X-Meshnet-{name} must be {expected}")
    return value


def _decompress(body: bytes, size: int) -> bytes:
    try:
        # The library trusts a size that the frame states, and heeds `max_output_size` only where it states none.
        if (stated := zstandard.frame_content_size(body)) not in (-1, size):
            raise WireError(f"the zstd frame holds {stated} bytes, but the shape and dtype make {size}")
        return zstandard.ZstdDecompressor().decompress(body, max_output_size=size, allow_extra_data=False)
    except zstandard.ZstdError:
        raise WireError(f"the body is not one zstd frame of {size} bytes") from None
