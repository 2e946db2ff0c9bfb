"""The tracker's own file: the mesh's key, its models, and who may join."""

from __future__ import annotations

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llmgate import ConfigError, Seconds
from llmgate_mesh.client import secret
from llmgate_mesh.topology import NodeId, Score, Wallet, origin


class Member(Struct, forbid_unknown_fields=True):
    id: NodeId
    token: str
    wallet: Wallet | None = None
    score: Score = 1.0
    models: list[str] | None = None
    endpoint: str | None = None

    def __post_init__(self) -> None:
        self.token = secret(self.token, f"the token of {self.id!r}")
        self.endpoint = self.endpoint and origin(self.endpoint)

    def __repr__(self) -> str:
        return f"<Member {self.id}>"


class TrackerConfig(Struct, forbid_unknown_fields=True):
    key: str
    models: dict[str, Annotated[int, Meta(gt=0, le=10_000)]]
    """How many layers each has. No node is believed about that."""
    nodes: list[Member]
    expiry: Seconds = 30
    version: Literal[1] = 1

    def __post_init__(self) -> None:
        self.key = secret(self.key, "key")
        ids, secrets = set[str](), {self.key}
        for member in self.nodes:
            if member.id in ids:
                raise ValueError(f"there are two nodes with the id {member.id!r}")
            if member.token in secrets:
                raise ValueError(f"the token of {member.id!r} is also the key or another node's token")
            if unknown := set(member.models or ()) - self.models.keys():
                raise ValueError(f"{member.id!r} has the model {min(unknown)!r}, which `models` does not list")
            ids.add(member.id)
            secrets.add(member.token)

    def __repr__(self) -> str:
        return f"<TrackerConfig of {len(self.nodes)} nodes>"

    @classmethod
    def read(cls, path: Path) -> TrackerConfig:
        try:
            raw = path.read_bytes()
            text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
            return msgspec.convert(_filled(tomllib.loads(text)), cls, strict=False)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: it is not UTF-8. Save the file as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"{path}: not valid TOML: {error}.") from None
        except (ConfigError, ValueError) as error:
            raise ConfigError(f"{path}: {str(error).replace('`$.', '`').rstrip('.')}.") from None


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item) for item in value]
    return re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", _variable, value) if isinstance(value, str) else value


def _variable(found: re.Match[str]) -> str:
    name, default = found.groups()
    if name not in os.environ and default is None:
        raise ConfigError(f"the environment variable {name} is not set.")
    return os.environ.get(name) or default or ""
