"""OpenAI's Batch API, which other providers and the `batches` plugin speak too."""

import asyncio
import hashlib
import re
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from msgspec import Raw, Struct

from llmgate import ConfigError
from llmgate.protocol import loads
from llmgate_batch.deferred.provider import Progress, ProviderError, Result

T = TypeVar("T")

_TIMEOUT = httpx.Timeout(120, connect=10)
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_CLOCK_SKEW = 3600
_LONGEST_MESSAGE = 2000
_QUEUE_FULL = "token_limit_exceeded"
_ACCOUNT_ID = re.compile(r"\b(?:org-|proj_)[A-Za-z0-9]{8,}")


class _HasId(Struct):
    id: str


class _Error(Struct):
    code: str | int | None = None
    message: str | None = None
    line: int | None = None


class _Errors(Struct):
    data: list[_Error] | None = None


class _Batch(_HasId):
    status: str
    input_file_id: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: float | str | None = None
    errors: _Errors | None = None


class _Page(Struct):
    data: list[_Batch]
    has_more: bool = False


class _File(_HasId):
    filename: str | None = None


class _Files(Struct):
    data: list[_File]


class _Response(Struct):
    status_code: int
    body: Any = None


class _ResultLine(Struct):
    custom_id: str
    response: _Response | None = None
    error: _Error | None = None


class OpenAIProvider:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        proxy: str | None = None,
        ca_file: Path | None = None,
    ) -> None:
        self._base = base_url(url)
        self._headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key and api_key.strip() else {}
        self._headers |= {name.lower(): value.strip() for name, value in (headers or {}).items()}
        self._secrets = [word for value in self._headers.values() for word in value.split() if len(word) >= 8]
        self._proxy = proxy
        self._ca_file = ca_file
        self._client: httpx.AsyncClient | None = None

    async def upload(self, path: str, bodies: Mapping[str, bytes]) -> str:
        lines = [{"custom_id": name, "method": "POST", "url": path, "body": Raw(body)} for name, body in bodies.items()]
        content = await asyncio.to_thread(msgspec.json.Encoder().encode_lines, lines)
        form = {"data": {"purpose": "batch"}, "files": {"file": (_filename(bodies), content, "application/jsonl")}}
        return (await self._request_json(_HasId, "POST", "files", **form)).id

    async def find_uploads(self, custom_ids: Sequence[str]) -> Sequence[str]:
        newest = await self._request_json(_Files, "GET", "files", params={"purpose": "batch"})  # Up to 10,000.
        name = _filename(custom_ids)
        return [file.id for file in newest.data if file.filename == name]

    async def create(self, path: str, file_id: str) -> str:
        body = {"input_file_id": file_id, "endpoint": path, "completion_window": "24h"}
        return (await self._request_json(_HasId, "POST", "batches", json=body)).id

    async def find(self, file_id: str, since: float) -> str | None:
        query = {"limit": "100"}
        while True:
            page = await self._request_json(_Page, "GET", "batches", params=query)
            for batch in page.data:
                if batch.input_file_id == file_id:
                    return batch.id
            if not page.has_more or not page.data or page.data[-1].id == query.get("after"):
                return None
            newest, oldest = page.data[0].created_at, page.data[-1].created_at
            if isinstance(newest, float) and isinstance(oldest, float) and oldest < min(newest, since - _CLOCK_SKEW):
                return None
            query["after"] = page.data[-1].id

    async def poll(self, job_id: str) -> Progress:
        batch = await self._request_json(_Batch, "GET", f"batches/{quote(job_id, '')}")
        if batch.status not in ("completed", "failed", "expired", "cancelled"):
            return Progress("running", validating=batch.status == "validating")
        reported = (batch.errors and batch.errors.data) or []
        errors = [(e.line, self._redact(e.message or str(e.code))) for e in reported]
        files = tuple(filter(None, (batch.output_file_id, batch.error_file_id)))
        return Progress(
            batch.status,  # type: ignore[arg-type]
            files=files,
            error=" ".join(message for line, message in errors if line is None),
            bad_lines={line: message for line, message in errors if line is not None},
            queue_full=batch.status == "failed" and not files and any(e.code == _QUEUE_FULL for e in reported),
        )

    async def results(self, file_id: str) -> AsyncIterator[tuple[str, Result]]:
        async with self._request("GET", f"files/{quote(file_id, '')}/content") as response:
            async for text in _lines(response):
                with suppress(ValueError):  # Its caller is told that there was no result.
                    line = msgspec.convert(loads(text), _ResultLine)
                    yield line.custom_id, self._without_secrets(_result(line))

    async def cancel(self, job_id: str) -> None:
        await self._request_json(object, "POST", f"batches/{quote(job_id, '')}/cancel")

    async def delete(self, file_id: str) -> None:
        async with self._request("DELETE", f"files/{quote(file_id, '')}") as response:
            await response.aread()

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await client.aclose()

    async def _request_json(self, shape: type[T], method: str, path: str, **options: Any) -> T:
        async with self._request(method, path, **options) as response:
            try:
                return msgspec.convert(loads(await response.aread()), shape)
            except ValueError:
                raise ProviderError("its answer is not that of a Batch API; check its URL") from None

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx.Response]:
        try:
            async with (await self._connected()).stream(method, path, **options) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._error_from(response)
                yield response
        except httpx.HTTPError as error:
            # The error's own text may name the address, or quote a header.
            sent = not isinstance(error, _NEVER_SENT)
            raise ProviderError(f"it did not answer ({type(error).__name__})", sent=sent) from None

    async def _connected(self) -> httpx.AsyncClient:
        if self._client is None:
            tls = await asyncio.to_thread(self._ssl_context)
            self._client = self._client or httpx.AsyncClient(
                base_url=self._base,
                headers=self._headers,
                timeout=_TIMEOUT,
                verify=tls,
                proxy=self._proxy,
                trust_env=False,
            )
        return self._client

    def _ssl_context(self) -> ssl.SSLContext:
        if self._base.scheme == "http":
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading certificates is slow.
        try:
            return ssl.create_default_context(cafile=self._ca_file) if self._ca_file else httpx.create_ssl_context()
        except OSError:
            raise ProviderError("the gateway cannot read its certificates (ca_file)", sent=False) from None

    def _error_from(self, response: httpx.Response) -> ProviderError:
        status, wait = response.status_code, response.headers.get("retry-after", "")
        if status == 401:  # Its own words may quote part of the key.
            return ProviderError("it refused the gateway's credentials (401)", status)
        message, code = f"it answered {status}", None
        with suppress(ValueError, LookupError, TypeError):
            reported = loads(response.content)["error"]
            message += f": {self._redact(str(reported if isinstance(reported, str) else reported['message']))}"
            code = reported["code"]
        retry_after = float(wait) if wait.isdecimal() else None
        return ProviderError(message, status, retry_after=retry_after, queue_full=code == _QUEUE_FULL)

    def _without_secrets(self, result: Result) -> Result:
        """A result may be kept on disk, and a failure may quote the key."""
        if result.status < 300 and not result.body.get("error"):
            return result
        body = self._redact(result.body)
        if result.status == 401 and isinstance(body.get("error"), dict):
            body["error"].pop("message", None)  # It may quote only part of the key.
        return Result(result.status, body)

    def _redact(self, reported: Any) -> Any:
        if isinstance(reported, dict):
            return {name: self._redact(value) for name, value in reported.items()}
        if isinstance(reported, list):
            return [self._redact(value) for value in reported]
        if isinstance(reported, str):
            for secret in self._secrets:
                reported = reported.replace(secret, "[hidden]")
            return _ACCOUNT_ID.sub("[hidden]", reported)[:_LONGEST_MESSAGE]
        return reported


def base_url(url: str) -> httpx.URL:
    """As for a backend, a bare host means /v1."""
    try:
        base = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or base.query or base.userinfo:
        raise ConfigError("url must be like https://api.example.com/v1, with no login or query.")
    return base.copy_with(path=base.path.rstrip("/") or "/v1")


def _filename(custom_ids: Iterable[str]) -> str:
    return f"llmgate-{hashlib.sha256(' '.join(custom_ids).encode()).hexdigest()[:32]}.jsonl"


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own would also break at U+2028, which JSON may hold."""
    pieces: list[bytes] = []
    async for chunk in response.aiter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*pieces, end])
            pieces.clear()
        pieces.append(rest)
    yield b"".join(pieces)


def _result(line: _ResultLine) -> Result:
    response, error = line.response, line.error or _Error()
    if response is not None and isinstance(response.body, dict):
        return Result(response.status_code, response.body)
    status = 504 if error.code == "batch_expired" else 502
    if response is not None and response.status_code >= 400:
        status = response.status_code
    return Result.error(status, str(error.code or "batch_failed"), error.message or "the provider gave no answer")
