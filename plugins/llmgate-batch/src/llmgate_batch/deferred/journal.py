"""What must outlive the process: the jobs at the provider, and the calls that have an Idempotency-Key."""

import secrets
import sqlite3
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.json import decode, encode

from llmgate_batch.deferred.provider import Result
from llmgate_batch.storage import Database, try_lock

_PENDING = "select id from calls where job = ? and result is null"
_UPDATE = "update jobs set entry = ? where id = ?"
_LINES = (
    "create table lines (id text primary key, name text, expires_at real)",
    "create index lines_by_expiry on lines (expires_at)",
)
_DAY = 86400
_LONGEST_WAIT = 7 * _DAY  # For room at the provider, and then for the job.


class KnownCall(NamedTuple):
    line: str
    """Names the work for the ledger. It stays the same from job to job, until the call's stored result expires."""
    job: str | None
    result: Result | None


def _name_lines(connection: sqlite3.Connection) -> None:
    """Format 1 named a line after its job, and the ledger has entries under those names."""
    for statement in _LINES:
        connection.execute(statement)
    query = "insert into lines select id, job || '/' || id, coalesce(expires_at, ?) from calls"
    connection.execute(query, [time.time() + _LONGEST_WAIT])


class JournalEntry(Struct):
    """How far a job has come. It holds no prompt."""

    id: str
    path: str
    started_at: float = field(name="began")
    calls: list[str] = []
    """Their ids, in the order of the uploaded file."""
    unanswered_uploads: list[list[str]] = []
    """The calls of each upload that may have left a file whose id is not known."""
    file_id: str | None = None
    """Once this is written, the job may exist at the provider."""
    provider_id: str | None = None
    files_to_delete: list[str] | None = field(default=None, name="leftovers")
    """The provider's files, once all that remains is to delete them."""


class Journal(Database):
    schema = (
        "create table jobs (id text primary key, backend text, entry blob)",
        "create table calls (id text primary key, job text, result blob, expires_at real)",
        "create index calls_by_job on calls (job)",
        "create index calls_by_expiry on calls (expires_at)",
        *_LINES,
    )
    migrations = (_name_lines,)

    def __init__(self, folder: Path, backend: str, keep: float) -> None:
        super().__init__(folder / "deferred.sqlite3", folder)
        self._backend = backend
        self._keep = keep

    def try_to_own(self, job_id: str) -> AbstractContextManager[bool]:
        """Only a job's owner asks the provider about it. A job with no owner is any worker's to take."""
        return try_lock(self._lock(job_id))

    async def begin(self, entry: JournalEntry, idempotent: Iterable[str]) -> list[str]:
        """Claims the idempotent calls for a job, and returns those that another job has already."""

        def change(connection: sqlite3.Connection) -> list[str]:
            connection.execute("delete from calls where expires_at <= ?", [time.time()])
            connection.execute("insert into jobs values (?, ?, ?)", (entry.id, self._backend, encode(entry)))
            claim = "insert or ignore into calls values (?, ?, null, null)"
            return [call_id for call_id in idempotent if not connection.execute(claim, (call_id, entry.id)).rowcount]

        return await self.change(change)

    async def update(self, entry: JournalEntry) -> None:
        await self.rows(_UPDATE, encode(entry), entry.id)

    async def save_results(self, entry: JournalEntry, results: Mapping[str, Result]) -> None:
        """Keeps the results of the job's idempotent calls. One that has none never ran, so its key is free again."""

        def change(connection: sqlite3.Connection) -> None:
            connection.execute(_UPDATE, (encode(entry), entry.id))
            for (call_id,) in connection.execute(_PENDING, [entry.id]).fetchall():
                if call_id in results:
                    row = encode(results[call_id]), time.time() + self._keep, call_id
                    connection.execute("update calls set result = ?, expires_at = ? where id = ?", row)
                    connection.execute("update lines set expires_at = ? where id = ?", row[1:])
                else:
                    connection.execute("delete from calls where id = ?", [call_id])

        await self.change(change)

    async def end(self, job_id: str) -> None:
        await self.rows("delete from jobs where id = ?", job_id)
        with suppress(OSError):  # Whoever takes this lock from now on finds no job.
            self._lock(job_id).unlink()

    async def look_up(self, call_id: str) -> KnownCall:
        """What is known of an idempotent call. A new one gets a name for its line."""

        def change(connection: sqlite3.Connection) -> KnownCall:
            now = time.time()
            query = "select job, result from calls where id = ? and coalesce(expires_at > ?, true)"
            job, result = connection.execute(query, (call_id, now)).fetchone() or (None, None)
            query = "select name, expires_at from lines where id = ? and expires_at > ?"
            line, expires_at = connection.execute(query, (call_id, now)).fetchone() or (secrets.token_hex(16), 0)
            if result is not None:
                return KnownCall(line, job, decode(result, type=Result))
            if expires_at < now + _LONGEST_WAIT:
                connection.execute("replace into lines values (?, ?, ?)", (call_id, line, now + _LONGEST_WAIT + _DAY))
            return KnownCall(line, job, None)

        return await self.change(change)

    async def recall(self, call_id: str) -> None:
        """Frees the key of a call that has no result yet. Its job's owner then drops the call."""
        await self.rows("delete from calls where id = ? and result is null", call_id)

    async def forget(self, call_id: str, refusal: Result) -> None:
        """Frees the key of a call that was refused, unless a retry of it has done so and has come further."""
        await self.rows("delete from calls where id = ? and result = ?", call_id, encode(refusal))

    async def jobs(self) -> list[str]:
        return [job for (job,) in await self.rows("select id from jobs where backend = ?", self._backend)]

    async def entry(self, job_id: str) -> JournalEntry | None:
        rows = await self.rows("select entry from jobs where id = ?", job_id)
        return decode(rows[0][0], type=JournalEntry) if rows else None

    async def pending_calls(self, job_id: str) -> list[str]:
        return [call_id for (call_id,) in await self.rows(_PENDING, job_id)]

    async def delete_expired(self) -> None:
        for table in ("calls", "lines"):
            await self.rows(f"delete from {table} where expires_at <= ?", time.time())

    def _lock(self, job_id: str) -> Path:
        return self._path.parent / f"{job_id}.lock"
