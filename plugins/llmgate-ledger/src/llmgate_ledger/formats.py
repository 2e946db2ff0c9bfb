"""Writes rows as a table, JSON or CSV, holding none but the current one."""

import csv
import json
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TextIO

import msgspec

_WIDEST_PADDING = 48


class _Unpriced:
    """Stands for a cost. It is null in JSON, where an amount must parse as a number."""

    def __str__(self) -> str:
        return "unpriced"


UNPRICED = _Unpriced()
_JSON = msgspec.json.Encoder(enc_hook=lambda unpriced: None)


class Table(NamedTuple):
    names: Sequence[str]
    """The first columns, whose text users chose."""
    figures: Sequence[str]
    rows: Iterable[Sequence[Any]]

    @property
    def columns(self) -> list[str]:
        return [*self.names, *self.figures]


def write_json(table: Table, currency: str, file: TextIO) -> None:
    columns, separator = table.columns, "\n"
    file.write(f'{{"currency":{json.dumps(currency)},"data":[')
    for row in table.rows:
        file.write(separator + _JSON.encode(dict(zip(columns, row, strict=True))).decode())
        separator = ",\n"
    file.write("\n]}\n")


def write_csv(table: Table, currency: str, file: TextIO) -> None:
    writer, names = csv.writer(file), len(table.names)
    ours = [name in ("day", "month") for name in table.names]
    writer.writerow([*map(_as_text, table.columns), "currency"])
    for row in table.rows:
        texts = [cell if is_ours else _as_text(cell) for is_ours, cell in zip(ours, row, strict=False)]
        writer.writerow([*texts, *row[names:], currency])


def write_table(table: Table, currency: str, file: TextIO) -> None:
    """Widths are known only after the last row, so the rows wait in a temporary file."""
    widths, names = [len(column) for column in table.columns], len(table.names)

    def line(cells: Sequence[str]) -> str:
        paddings = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
        left = [cell + padding for cell, padding in zip(cells[:names], paddings, strict=False)]
        right = [padding + cell for cell, padding in zip(cells[names:], paddings[names:], strict=True)]
        return "  ".join(left + right) + "\n"

    with tempfile.SpooledTemporaryFile(1 << 20) as waiting:
        for row in table.rows:
            cells = ["-" if cell in (None, "") else str(cell) for cell in row]
            widths = list(map(max, widths, map(_width, cells)))
            waiting.write(msgspec.json.encode(cells) + b"\n")
        widths = [min(width, _WIDEST_PADDING) for width in widths]
        waiting.seek(0)
        file.write(line(table.columns))
        file.writelines(line(msgspec.json.decode(cells)) for cells in waiting)
    file.write(f"Amounts are in {currency}.\n")


def _as_text(name: str | None) -> str | None:
    """A spreadsheet would run `=cmd()`, and turn `007` into 7. Where it splits at `;`, that starts a cell too."""
    if not name or (name[0].isalpha() and ";" not in name and name.lower() not in ("true", "false")):
        return name
    return "'" + name.replace(";", ";'")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))


class Format(NamedTuple):
    write: Callable[[Table, str, TextIO], None]
    media_type: str


FORMATS = {
    "table": Format(write_table, "text/plain"),
    "json": Format(write_json, "application/json"),
    "csv": Format(write_csv, "text/csv"),
}
