"""Brings a store from format 1, whose inputs may be in Windows-1252, to format 2, whose inputs are all Unicode."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from llmgate_batch.storage import write_file

# These are format 1's rules for reading a file. They must not follow later changes to the reader.
_PADDING = " \t\r\n\f\v\xa0\ufeff\u200b\x1a\0"
_UNDECODED = re.compile("[\udc80-\udcff]")
_SURELY_UTF8 = re.compile("[\xa0-\xff\u2000-\u20ff\U00010000-\U0010ffff]|[\x80-\ud7ff]{2}")
_SET_SIZE = "update files set document = cast(json_set(cast(document as text), '$.bytes', ?) as blob) where id = ?"


def convert_inputs_to_utf8(folder: Path, connection: sqlite3.Connection) -> None:
    """It can be run again after a crash: each file is replaced whole, and a converted file converts to itself."""
    outputs = {file_id for (file_id,) in connection.execute("select id from files where purpose != 'batch'")}
    # Not only those with a row: a queued job may still need an input that its owner has deleted.
    for path in [path for path in folder.glob("file-*") if not path.suffix and path.name not in outputs]:
        _convert(path)
        connection.execute(_SET_SIZE, (path.stat().st_size, path.name))
    if os.name == "posix":  # The new files must be on the disk before the new format's number is.
        os.fsync(descriptor := os.open(folder, os.O_RDONLY))
        os.close(descriptor)


def _convert(path: Path) -> None:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    is_utf8, undecoded, beyond_ascii = encoding == "utf-8-sig", 0, 0
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        while encoding.startswith("utf-8") and (block := text.read(1024 * 1024)):
            if not block.isascii():
                is_utf8 = is_utf8 or bool(_SURELY_UTF8.search(block))
                undecoded += _UNDECODED.subn("", block)[1]
                beyond_ascii += len(block) - len(block.encode("ascii", "ignore"))
    if undecoded:
        write_file(path, _converted_lines(path, every_line=not is_utf8 and 2 * undecoded >= beyond_ascii))


def _converted_lines(path: Path, *, every_line: bool) -> Iterator[bytes]:
    """In a UTF-8 file, only a line with no UTF-8 of its own was read as Windows-1252."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as text:
        for line in text:
            part = line if every_line else line.strip(_PADDING)
            if every_line or _UNDECODED.sub("", part).isascii():
                line = line.replace(part, part.encode(errors="surrogateescape").decode("cp1252", "replace"), 1)
            yield line.encode(errors="surrogateescape")
