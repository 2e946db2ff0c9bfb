"""Reads a batch's input, in UTF-8, UTF-16 or UTF-32, and says what is wrong with a line."""

import codecs
import json
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from llmgate.protocol import loads
from llmgate_batch.batches.objects import Problem
from llmgate_batch.batches.ordering import sort_key

BAD_ENCODING = "invalid_encoding"
# Joining files leaves a byte-order mark at the start of a line, and on Windows a Ctrl-Z at the end.
_PADDING = " \t\n\f\v\xa0\ufeff\u200b\x1a\0"
_LONGEST_ID = 512
# No valid text decodes to a lone surrogate. `surrogateescape` would do, but it raises on UTF-16 and UTF-32.
_UNDECODED, _MARK_UNDECODED = "\udcff", "llmgate_batch.mark"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))


class InputLine(NamedTuple):
    number: int
    custom_id: str
    sort_key: bytes
    """Its place in the order of running. No two are equal, even for one prompt."""
    body: bytes

    @property
    def model_checksum(self) -> bytes:
        return self.sort_key[:4]


class BadLineError(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.code, self.message, self.param = code, message, param

    def at(self, number: int) -> Problem:
        return Problem(self.code, f"Line {number} {self.message}", self.param, number)


def numbered_lines(path: Path, longest: int) -> Generator[tuple[int, str | BadLineError]]:
    """Each line that is not blank, or why it cannot be read, with the number that an editor shows."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    name = "-".join(encoding.upper().split("-")[:2])
    with path.open(encoding=encoding, errors=_MARK_UNDECODED) as text:
        for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
            if len(line.removesuffix("\n")) > longest:
                while line and not line.endswith("\n"):
                    line = text.readline(longest)
                yield number, BadLineError("line_too_long", f"is longer than {longest} bytes (limits.body_bytes).")
            elif _UNDECODED in line:
                yield number, BadLineError(BAD_ENCODING, f"is not valid {name}. Save the file as UTF-8.")
            elif line := line.strip(_PADDING):
                yield number, line


def read_lines(path: Path, endpoint: str, longest: int) -> Generator[InputLine | Problem]:
    for number, text in numbered_lines(path, longest):
        try:
            yield _checked(number, parse(text), endpoint)
        except BadLineError as error:
            yield error.at(number)


def parse(text: str | BadLineError) -> dict[str, Any]:
    if isinstance(text, BadLineError):
        raise text
    try:
        request = loads(text.encode())
    except ValueError as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadLineError("invalid_json_line", f"is not JSON ({cause}). Put one whole request on each line.") from None
    if not isinstance(request, dict):
        raise BadLineError("invalid_json_line", "is not a JSON object. Put one whole request on each line.")
    return request


def endpoint_of(url: object) -> str:
    """As with a call, the `/v1` may be left out."""
    return "/v1/" + str(url).strip().strip("/").removeprefix("v1/")


def _checked(number: int, request: dict[str, Any], endpoint: str) -> InputLine:
    custom_id, url, body = request.get("custom_id"), request.get("url"), request.get("body")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _LONGEST_ID:
        message = f"needs a `custom_id`: a string of 1 to {_LONGEST_ID} characters, in quotes."
        raise BadLineError("invalid_custom_id", message, "custom_id")
    if (method := str(request.get("method") or "POST")).strip().upper() != "POST":
        raise BadLineError("invalid_method", f"has the `method` {method[:100]!r}, and it must be POST.", "method")
    if url is not None and endpoint_of(url) != endpoint:
        raise BadLineError("invalid_url", f"has the `url` {str(url)[:100]!r}, but the batch is for {endpoint}.", "url")
    if not isinstance(body, dict):
        raise BadLineError("invalid_body", "needs a `body`, as a JSON object.", "body")
    if not isinstance(body.get("model"), str) or not body["model"]:
        raise BadLineError("invalid_body", "needs a `model` in its `body`, as a string.", "body.model")
    whole = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    try:
        return InputLine(number, custom_id, sort_key(whole) + number.to_bytes(8), msgspec.json.encode(whole))
    except (RecursionError, OverflowError, ValueError):
        raise BadLineError("invalid_body", "has a `body` too deep or too odd to send.", "body") from None
