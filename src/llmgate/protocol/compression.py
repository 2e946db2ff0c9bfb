import zlib
from collections.abc import Iterator

ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_STEP = 256 * 1024


class Inflater:
    """Undoes gzip or deflate in small steps, so that the reader can stop a bomb early. Raises zlib.error."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(32 + zlib.MAX_WBITS)
        self._fresh = True

    @property
    def complete(self) -> bool:
        return self._zlib.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._fresh and data:
            self._fresh = False
            if data[0] != 0x1F and data[0] & 0x0F != 8:  # .NET's "deflate" has no zlib header.
                self._zlib = zlib.decompressobj(-zlib.MAX_WBITS)
        while True:
            if self._zlib.eof and data:  # A gzip file may have several members.
                self._zlib = zlib.decompressobj(32 + zlib.MAX_WBITS)
            piece = self._zlib.decompress(data, _STEP)
            data = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
            if piece:
                yield piece
            if not data and len(piece) < _STEP:
                return
