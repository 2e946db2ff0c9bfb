"""The folder that workers share: an index in SQLite, each file's bytes, and a job store for each running job."""

import asyncio
import math
import shutil
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.json import decode, encode

from llmgate_batch.batches.migrations import convert_inputs_to_utf8
from llmgate_batch.batches.objects import FINAL_STATUSES, Batch, File, JobSettings, Options, now
from llmgate_batch.storage import Database, StoreError, store_errors

# A file with no row may be one that a worker is still writing.
_ABANDONED_SECONDS = 3600
_LEAST_FILE_BYTES = 16 * 1024  # The smallest file still takes a block, an inode and a row.
_BYTES_OF = """
    select (select total(max(json_extract(cast(document as text), '$.bytes'), :least)) from files where owner = :owner)
    + (select total(length(document)) from batches where owner = :owner)"""
_DELETED_INPUTS = """
    select distinct json_extract(cast(document as text), '$.input_file_id') as input from batches
    where owner = ? and ended_at is null and input not in (select id from files)"""


class Store(Database):
    schema = (
        "create table files (id text primary key, owner text, purpose text, expires_at integer, document blob)",
        "create index files_by_owner on files (owner, id)",
        "create table batches (id text primary key, owner text, ended_at integer, terms blob, document blob)",
        "create index batches_by_owner on batches (owner, id)",
        "create index batches_by_end on batches (ended_at, id)",
    )

    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder / "batches.sqlite3", folder, folder / "files", folder / "jobs")
        self.folder = folder
        self._options = options
        self.migrations = [partial(convert_inputs_to_utf8, folder / "files")]

    def file_path(self, file_id: str) -> Path:
        """Only for an id that was made here, never for one that a request gave."""
        return self.folder / "files" / file_id

    def job_store_path(self, batch_id: str) -> Path:
        return self.folder / "jobs" / f"{batch_id}.sqlite3"

    def require_space(self, size: int) -> None:
        """New work may not use the last of the disk, which running jobs need for their results."""
        if size > self.spare_bytes():
            raise StoreError.full()

    def spare_bytes(self) -> int:
        with store_errors():
            return shutil.disk_usage(self.folder).free - self._options.min_free_bytes

    async def bytes_of(self, owner: str) -> int:
        """What an owner keeps on the disk, with the deleted inputs that its queued jobs still need."""

        def add_up(connection: sqlite3.Connection) -> int:
            [(size,)] = connection.execute(_BYTES_OF, {"owner": owner, "least": _LEAST_FILE_BYTES})
            for (file_id,) in connection.execute(_DELETED_INPUTS, [owner]).fetchall():
                with suppress(FileNotFoundError):
                    size += self.file_path(file_id).stat().st_size
            return int(size)

        return await self.run(add_up)

    # Files.

    def new_file(self, file_id: str, size: int, filename: str, purpose: str, keep: float) -> File:
        expires_at = math.ceil(time.time() + min(keep, self._options.keep))
        return File(id=file_id, bytes=size, filename=filename, purpose=purpose, created_at=now(), expires_at=expires_at)

    async def add_file(self, owner: str, file: File) -> None:
        await self.change(lambda connection: _insert_file(connection, owner, file))

    async def file(self, owner: str, file_id: str) -> File | None:
        query = "select document from files where owner = ? and id = ? and expires_at > ?"
        rows = await self.rows(query, owner, file_id, now())
        return decode(rows[0][0], type=File) if rows else None

    async def files(self, owner: str, purpose: str | None, after: str | None, limit: int, order: str) -> list[File]:
        beyond, order = (">", "asc") if order == "asc" else ("<", "desc")
        query = f"""
            select document from files where owner = ? and expires_at > ? and purpose = coalesce(?, purpose)
            and coalesce(id {beyond} ?, true) order by id {order} limit ?"""
        rows = await self.rows(query, owner, now(), purpose, after, limit)
        return [decode(document, type=File) for (document,) in rows]

    async def delete_file(self, file: File) -> None:
        await self.rows("delete from files where id = ?", file.id)
        if file.id not in await self._unread_inputs():
            await asyncio.to_thread(self.file_path(file.id).unlink, missing_ok=True)

    # Batches.

    async def add_batch(self, batch: Batch, settings: JobSettings, most_unfinished: int) -> bool:
        """False if its owner has too many unfinished ones."""
        row = batch.id, settings.owner.name, encode(settings), encode(batch), settings.owner.name, most_unfinished
        query = """
            insert into batches select ?, ?, null, ?, ?
            where (select count(*) from batches where owner = ? and ended_at is null) < ?"""
        return await self.change(lambda connection: bool(connection.execute(query, row).rowcount))

    async def batch(self, owner: str, batch_id: str) -> Batch | None:
        rows = await self.rows("select document from batches where owner = ? and id = ?", owner, batch_id)
        return decode(rows[0][0], type=Batch) if rows else None

    async def batches(self, owner: str, after: str | None, limit: int) -> list[Batch]:
        query = "select document from batches where owner = ? and coalesce(id < ?, true) order by id desc limit ?"
        return [decode(document, type=Batch) for (document,) in await self.rows(query, owner, after, limit)]

    async def unfinished(self) -> list[tuple[Batch, JobSettings]]:
        """The oldest first."""
        return await self._with_settings("where ended_at is null order by id")

    async def last_finished(self, limit: int) -> list[tuple[Batch, JobSettings]]:
        return await self._with_settings("where ended_at is not null order by ended_at desc, id desc limit ?", limit)

    async def update(self, batch_id: str, edit: Callable[[Batch], None], files: Sequence[File] = ()) -> Batch:
        """Edits the batch as it now stands, and gives its owner `files`: all or nothing."""

        def change(connection: sqlite3.Connection) -> Batch:
            [(owner, before)] = connection.execute("select owner, document from batches where id = ?", [batch_id])
            edit(batch := decode(before, type=Batch))
            if (after := encode(batch)) != before:
                ended_at = now() if batch.status in FINAL_STATUSES else None
                query = "update batches set document = ?, ended_at = ? where id = ?"
                connection.execute(query, (after, ended_at, batch_id))
            for file in files:
                _insert_file(connection, owner, file)
            return batch

        return await self.change(change)

    # Clean-up, by the one worker that runs the jobs.

    async def delete_job_store(self, batch_id: str) -> None:
        await asyncio.to_thread(_remove, list((self.folder / "jobs").glob(f"{batch_id}.*")))

    async def clean_up(self) -> None:
        """Removes what has expired, and what a killed worker left behind. Bytes go first, in case the disk is full."""
        moment = now()
        expiry: dict[str, float] = dict(await self.rows("select id, expires_at from files"))
        job_stores = await asyncio.to_thread(lambda: list((self.folder / "jobs").glob("batch_*")))
        running = {batch.id for batch, _ in await self.unfinished()}
        needed = await self._unread_inputs()

        def is_expired(path: Path) -> bool:
            with suppress(FileNotFoundError):
                return expiry.get(path.name, path.stat().st_mtime + _ABANDONED_SECONDS) <= moment
            return False

        def remove() -> None:
            _remove([path for path in job_stores if path.stem not in running])
            _remove([path for path in self.folder.glob("files/file-*") if path.name not in needed and is_expired(path)])

        await asyncio.to_thread(remove)
        await self.rows("delete from files where expires_at <= ?", moment)
        await self.rows("delete from batches where ended_at < ?", moment - self._options.keep)

    async def _unread_inputs(self) -> set[str]:
        return {batch.input_file_id for batch, _ in await self.unfinished() if batch.in_progress_at is None}

    async def _with_settings(self, choice: str, *values: int) -> list[tuple[Batch, JobSettings]]:
        rows = await self.rows(f"select document, terms from batches {choice}", *values)
        return [(decode(document, type=Batch), decode(settings, type=JobSettings)) for document, settings in rows]


def _insert_file(connection: sqlite3.Connection, owner: str, file: File) -> None:
    row = file.id, owner, file.purpose, file.expires_at, encode(file)
    connection.execute("insert into files values (?, ?, ?, ?, ?)", row)


def _remove(paths: Sequence[Path]) -> None:
    with store_errors():
        for path in paths:
            path.unlink(missing_ok=True)
