"""Cloud Storage, through which a job's requests and results pass. Objects are named by their `gs://` URIs."""

from collections.abc import AsyncIterator
from typing import TypeVar
from urllib.parse import quote

from msgspec import Struct

from llmgate_batch.deferred.api import Api, StatusError
from llmgate_batch.deferred.provider import ProviderError

T = TypeVar("T")


class _Object(Struct):
    name: str


class _Page(Struct, rename="camel"):
    items: list[_Object] = []
    next_page_token: str = ""


class Bucket:
    def __init__(self, api: Api, place: str) -> None:
        self.folder = f"gs://{place.removeprefix('gs://').rstrip('/')}/"
        """Where new jobs go. An unfinished job keeps the place that it had."""
        self._api = api

    async def write(self, uri: str, content: bytes) -> None:
        bucket, name = _parts(uri)
        query, headers = {"uploadType": "media", "name": name}, {"content-type": "application/jsonl"}
        await self._api.json(
            _Object, "POST", f"upload/{_objects(bucket)}", params=query, headers=headers, content=content
        )

    def lines(self, shape: type[T], uri: str) -> AsyncIterator[T]:
        return self._api.lines(shape, _path(uri), params={"alt": "media"})

    async def starting_with(self, uri: str) -> list[str]:
        bucket, prefix = _parts(uri)
        query, found = {"prefix": prefix}, list[str]()
        while True:
            page = await self._api.json(_Page, "GET", _objects(bucket), params=query)
            found += [f"gs://{bucket}/{item.name}" for item in page.items]
            if not page.next_page_token:
                return found
            query["pageToken"] = page.next_page_token

    async def delete(self, uri: str) -> None:
        """An object, or all that is in a folder."""
        for each in await self.starting_with(uri) if uri.endswith("/") else [uri]:
            try:
                await self._api.send("DELETE", _path(each))
            except StatusError as error:
                if error.status != 404:
                    raise

    async def aclose(self) -> None:
        await self._api.aclose()


def _parts(uri: str) -> tuple[str, str]:
    bucket, _, name = uri.removeprefix("gs://").partition("/")
    if not uri.startswith("gs://") or not name:
        raise ProviderError("it was made for another provider", 404)
    return bucket, name


def _objects(bucket: str) -> str:
    return f"storage/v1/b/{quote(bucket, '')}/o"


def _path(uri: str) -> str:
    bucket, name = _parts(uri)
    return f"{_objects(bucket)}/{quote(name, '')}"
