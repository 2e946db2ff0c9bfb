"""The command's side of the Batch API. A failure is a `ConfigError`, which the command prints as one line."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from llmgate import ConfigError
from llmgate_batch.deferred.api import base_url

KEY_VARIABLE = "LLMGATE_KEY"


class UnavailableError(ConfigError):
    """The gateway may be restarting."""


class _MissingError(ConfigError):
    """The gateway has no such file or job."""


class Client:
    def __init__(self, url: str) -> None:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE} holds characters that no key has.")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        timeout = httpx.Timeout(300, connect=10)
        self._http = httpx.Client(base_url=base_url(url), headers=headers, timeout=timeout, trust_env=False)

    def close(self) -> None:
        self._http.close()

    def upload(self, source: Path) -> str:
        name = source.name.encode(errors="replace").decode()
        with source.open("rb") as file:
            reply = self._request_json("POST", "files", data={"purpose": "batch"}, files={"file": (name, file)})
        return str(reply["id"])

    def has_file(self, file_id: str) -> bool:
        with suppress(_MissingError):
            return bool(self._request_json("GET", f"files/{quote(file_id, '')}"))
        return False

    def create(self, file_id: str, endpoint: str, window: str, metadata: Mapping[str, str]) -> dict[str, Any]:
        body = {"input_file_id": file_id, "endpoint": endpoint, "completion_window": window, "metadata": metadata}
        return self._request_json("POST", "batches", json=body)

    def batch(self, batch_id: str) -> dict[str, Any]:
        return self._request_json("GET", f"batches/{quote(batch_id, '')}")

    def cancel(self, batch_id: str) -> dict[str, Any]:
        return self._request_json("POST", f"batches/{quote(batch_id, '')}/cancel")

    def batches(self) -> Iterator[dict[str, Any]]:
        """The newest first."""
        query = {"limit": "100"}
        while True:
            page = self._request_json("GET", "batches", params=query)
            yield from page["data"]
            if not page.get("has_more"):
                return
            query["after"] = page["data"][-1]["id"]

    def download(self, files: Mapping[Path, str]) -> None:
        """No file has its name until all are whole."""
        parts = {path: path.with_name(f"{path.name}.{os.getpid()}.part") for path in files}
        try:
            for path, file_id in files.items():
                url = f"files/{quote(file_id, '')}/content"
                with self._request("GET", url) as reply, parts[path].open("wb") as part:
                    part.writelines(reply.iter_bytes())
            for path, whole in parts.items():
                whole.replace(path)
        finally:
            for leftover in parts.values():
                leftover.unlink(missing_ok=True)

    def _request_json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        with self._request(method, path, **options) as reply:
            found = _json(reply)
        if "object" not in found:
            raise ConfigError(f"{self._http.base_url} is not a Batch API. Check --url.")
        return found

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    raise _error_from(reply)
                yield reply
        except httpx.HTTPError as error:
            raise UnavailableError(f"no gateway answers at {self._http.base_url} ({error}). See --url.") from None


def _json(reply: httpx.Response) -> dict[str, Any]:
    reply.read()
    try:
        found = reply.json()
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _error_from(reply: httpx.Response) -> ConfigError:
    status, reported = reply.status_code, _json(reply).get("error")
    error = reported if isinstance(reported, dict) else {}
    if status == 401:
        return ConfigError(f"the gateway answered 401. Put your key in {KEY_VARIABLE}.")
    if error.get("code") == "route_not_found":
        return ConfigError("the gateway has no Batch API. Add `batches` to its plugins.")
    message = "".join(filter(str.isprintable, str(error.get("message") or "It gave no reason.")))
    kind = _MissingError if status == 404 else UnavailableError if status >= 500 or status == 429 else ConfigError
    return kind(f"the gateway answered {status}: {message}")
