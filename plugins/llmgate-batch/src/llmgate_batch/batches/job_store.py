"""One job's lines and results, in a database of their own, so that memory does not grow with the job."""

import sqlite3
from collections.abc import AsyncIterator, Container, Iterator
from contextlib import closing
from functools import partial
from itertools import starmap
from pathlib import Path

import anyio.lowlevel

from llmgate_batch.batches.jsonl import InputLine
from llmgate_batch.batches.objects import Counts, Problem, Tokens
from llmgate_batch.batches.output import LineResult, not_run_line
from llmgate_batch.storage import Database, write_file

_MOST_PROBLEMS = 100
_BYTES_IN_A_STEP = 1024 * 1024
_AFTER_ANY_PROMPT = b"\xff" * 1024


class JobStore(Database):
    schema = (
        "create table lines (number integer primary key, custom_id text unique, rank blob, body blob)",
        "create index lines_by_rank on lines (rank)",
        "create table results (number integer primary key, ok integer, text blob)",
        "create table totals (lines, completed, failed, input, cached, output, reasoning)",
        "insert into totals values (0, 0, 0, 0, 0, 0, 0)",
    )
    durable = False

    async def load(self, lines: Iterator[InputLine | Problem]) -> list[Problem]:
        """Stores the lines, and returns the first of their problems."""
        problems: list[Problem] = []

        def step(connection: sqlite3.Connection) -> bool:
            size = 0
            for line in lines:
                if isinstance(line, Problem):
                    problems.append(line)
                elif not connection.execute("insert or ignore into lines values (?, ?, ?, ?)", line).rowcount:
                    problems.append(_repeated(connection, line))
                else:
                    size += len(line.body)
                if size > _BYTES_IN_A_STEP or len(problems) == _MOST_PROBLEMS:
                    return len(problems) < _MOST_PROBLEMS
            return False

        while await self.change(step):
            await anyio.lowlevel.checkpoint()
        await self.rows("update totals set lines = (select count(*) from lines)")
        await self.rows("pragma wal_checkpoint(truncate)")  # From here on, they survive a power cut.
        return problems

    async def pending(self, except_for: Container[bytes]) -> AsyncIterator[InputLine]:
        """The lines that have no result, by sort key. Models may be added to `except_for` meanwhile."""
        sort_key = b""
        while lines := await self.run(partial(_pending_after, sort_key)):
            for line in lines:
                if line.model_checksum not in except_for:
                    yield line
            last = lines[-1]
            sort_key = last.model_checksum + _AFTER_ANY_PROMPT if last.model_checksum in except_for else last.sort_key

    async def record(self, line: InputLine, result: LineResult) -> None:
        def change(connection: sqlite3.Connection) -> None:
            row = line.number, result.ok, result.text
            if connection.execute("insert or ignore into results values (?, ?, ?)", row).rowcount:
                query = """
                    update totals set completed = completed + ?, failed = failed + ?,
                    input = input + ?, cached = cached + ?, output = output + ?, reasoning = reasoning + ?"""
                connection.execute(query, (result.ok, not result.ok, *result.tokens))

        await self.change(change)

    async def totals(self) -> tuple[Counts, Tokens]:
        [(*counts, prompt, cached, output, reasoning)] = await self.rows("select * from totals")
        tokens = Tokens(prompt, {"cached_tokens": cached}, output, {"reasoning_tokens": reasoning}, prompt + output)
        return Counts(*counts), tokens

    async def export(self, path: Path, *, ok: bool, unfinished: Problem) -> int:
        """Writes the answers or the failures, in the order of the input, and returns their size."""
        query = """
            select custom_id, text from lines left join results using (number)
            where coalesce(ok, false) = ? order by number"""

        def write(connection: sqlite3.Connection) -> int:
            with closing(connection.execute(query, [ok])) as rows:
                return write_file(path, (text or not_run_line(custom_id, unfinished) for custom_id, text in rows))

        return await self.run(write)


def _pending_after(sort_key: bytes, connection: sqlite3.Connection) -> list[InputLine]:
    query = "select * from lines where rank > ? and number not in (select number from results) order by rank limit 64"
    lines, size = [], 0
    with closing(connection.execute(query, [sort_key])) as rows:
        for line in starmap(InputLine, rows):
            lines.append(line)
            size += len(line.body)
            if size > _BYTES_IN_A_STEP:
                break
    return lines


def _repeated(connection: sqlite3.Connection, line: InputLine) -> Problem:
    [first] = connection.execute("select number from lines where custom_id = ?", [line.custom_id]).fetchone()
    message = f"Line {line.number} repeats the `custom_id` {line.custom_id[:100]!r} of line {first}."
    return Problem("duplicate_custom_id", message, "custom_id", line.number)
