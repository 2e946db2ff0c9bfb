"""Makes the provider that the plugin's options ask for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llmgate import ConfigError
from llmgate_batch.deferred import anthropic, vertex
from llmgate_batch.deferred.api import Api, base_url
from llmgate_batch.deferred.openai import OpenAIProvider
from llmgate_batch.deferred.provider import Provider
from llmgate_batch.deferred.vertex.bucket import Bucket
from llmgate_batch.deferred.vertex.lines import check_model


class Connection(NamedTuple):
    url: str | None
    api_key: str | None
    headers: Mapping[str, str] | None
    proxy: str | None
    ca_file: Path | None


@dataclass
class VertexOptions:
    project: str | None
    location: str | None
    bucket: str | None
    credentials: Path | None
    storage_url: str | None


def chosen_provider(
    provider: Any, models: Sequence[str], connection: Connection, options: VertexOptions
) -> tuple[Provider, str | None]:
    """The provider, and its URL."""
    if provider == "vertex":
        return _vertex(models, connection, options)
    for name, value in vars(options).items():
        if value is not None:
            raise ConfigError(f'{name} is only for provider = "vertex".')
    url, api_key, headers, proxy, ca_file = connection
    if hasattr(provider, "poll"):
        return provider, url
    if provider == "anthropic" or (provider is None and url and base_url(url).host == anthropic.HOST):
        url = url or f"https://{anthropic.HOST}"
        return anthropic.AnthropicProvider(url, api_key, headers, proxy=proxy, ca_file=ca_file), url
    if provider not in (None, "openai"):
        raise ConfigError('provider must be "openai", "anthropic", "vertex" or, from Python, a llmgate_batch.Provider.')
    if url is None:
        raise ConfigError("missing key 'url'.")
    return OpenAIProvider(url, api_key, headers, proxy=proxy, ca_file=ca_file), url


def _vertex(models: Sequence[str], connection: Connection, options: VertexOptions) -> tuple[Provider, str]:
    url, api_key, headers, proxy, ca_file = connection
    if api_key is not None:
        raise ConfigError("Vertex AI's batch jobs take no api_key. Set `credentials`, or use the machine's own.")
    project = _required("project", options.project, r"[a-z0-9][a-z0-9.:-]*", "my-project")
    location = _required("location", options.location, r"[a-z][a-z0-9-]*", "us-central1")
    bucket = _required("bucket", options.bucket, r"(gs://)?[a-z0-9][a-z0-9._-]*(/[\w./=-]*)?", "gs://my-bucket/folder")
    for model in models:
        check_model(model)
    try:
        from llmgate_batch.deferred.vertex.credentials import GoogleAuth
    except ImportError:
        raise ConfigError('Vertex AI needs google-auth. Install it with the extra: "llmgate-batch[vertex]".') from None
    auth = GoogleAuth(options.credentials, proxy, ca_file)
    url = url or vertex.endpoint(location)
    urls = base_url(url), base_url(options.storage_url or "https://storage.googleapis.com", "/", "storage_url")
    jobs, storage = (
        Api(base, headers, private=vertex.PRIVATE, proxy=proxy, ca_file=ca_file, auth=auth) for base in urls
    )
    return vertex.VertexProvider(jobs, Bucket(storage, bucket), f"projects/{project}/locations/{location}"), url


def _required(name: str, value: str | None, form: str, example: str) -> str:
    if value is None:
        raise ConfigError(f"missing key {name!r}, which Vertex AI needs.")
    if not re.fullmatch(form, value):
        raise ConfigError(f'{name} must be like "{example}".')
    return value
