"""Keeps bans and quarantines on disk, so that they outlive the gateway."""

import asyncio
import hashlib
import logging
import os
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec

from llmgate import ConfigError, Gateway, GatewayError
from llmgate_mesh.gateway.bans import Bans

logger = logging.getLogger("llmgate")

_RESTORED = "mesh-restored/1"
"""A memo whose absence shows that the memo store is new, or has lost its contents."""


class _StoredBan(msgspec.Struct):
    version: Literal[1]
    key: str


class BanFolder:
    """Each ban is a file of its own, so that workers need no lock. The first ban makes the folder."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> set[str]:
        keys = set()
        for file in self._files():
            try:
                keys.add(msgspec.json.decode(file.read_bytes(), type=_StoredBan).key)
            except FileNotFoundError:
                pass  # Another worker has just lifted it.
            except (OSError, ValueError) as error:
                raise ConfigError(f"the ban in {file} cannot be read ({error}). Upgrade, or remove it.") from None
        return keys

    def write(self, added: Collection[str], lifted: Collection[str]) -> None:
        if added and not self._path.is_dir():
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            (self._path / ".gitignore").write_text("*\n")
        for key in added:
            draft = self._path / f"{secrets.token_hex(8)}.draft"
            try:
                with draft.open("wb") as file:
                    file.write(msgspec.json.encode(_StoredBan(1, key)))
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._file(key))
            finally:
                draft.unlink(missing_ok=True)
        for key in lifted:
            self._file(key).unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        try:
            return [file for file in self._path.iterdir() if file.match("ban-*.json")]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise ConfigError(f"the bans in {self._path} cannot be read ({error.strerror}).") from None

    def _file(self, key: str) -> Path:
        return self._path / f"ban-{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


class BanStore:
    """If workers share their memos, those decide and the folder is a copy. Otherwise the folder decides."""

    def __init__(self, gateway: Gateway, bans: Bans, folder: Path) -> None:
        self._gateway = gateway
        self._bans = bans
        self._folder = BanFolder(folder)
        self._stored: set[str] = set()
        """What the folder had when it was last read or written."""
        self._lock = asyncio.Lock()
        self._problem = ""

    async def change(self, key: str, *, banned: bool) -> None:
        async with self._lock:
            await self._gateway.stores.memos.put(key, b"1" if banned else None)
            saved = await (self._write({key}, set()) if banned else self._write(set(), {key}))
        if not saved and not self._gateway.shares_state:
            message = f"This worker made the change, but cannot store it ({self._problem}). Set the mesh's `store`."
            raise GatewayError(507, message, code="ban_not_stored", headers={"x-should-retry": "false"})

    async def sync(self) -> None:
        """Raises `ConfigError` if the folder cannot be read."""
        async with self._lock:
            memos, shared = self._gateway.stores.memos, self._gateway.shares_state
            before, self._stored = self._stored, await asyncio.to_thread(self._folder.read)
            if not (shared and await memos.get(_RESTORED)):
                for key in self._stored ^ before:
                    await memos.put(key, b"1" if key in self._stored else None)
                await memos.put(_RESTORED, b"1")
            await self._write(self._bans.memos - self._stored, self._stored - self._bans.memos)

    async def _write(self, added: set[str], lifted: set[str]) -> bool:
        if not (added or lifted):
            return True
        try:
            await asyncio.to_thread(self._folder.write, added, lifted)
        except OSError as error:
            if self._problem != str(error.strerror):
                self._problem = str(error.strerror)
                logger.error("The mesh's bans cannot be stored: %s", error)
            return False
        self._stored, self._problem = (self._stored | added) - lifted, ""
        return True
