"""What the operator writes. docs/launch.md explains each key."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from llmgate import Count, Seconds

Argument = str | int | float
"""TOML lets a number stand unquoted in a command."""
Name = Annotated[str, Meta(min_length=1)]


class BackendOptions(Struct, frozen=True, kw_only=True):
    """These mean what they do for any backend."""

    slots: Count | None = None
    context: Count | None = None
    kind: str | None = None
    routes: list[str] | None = None
    tags: dict[str, str] | None = None
    weight: float | None = None
    owner: str | None = None
    overflow_after: float | None = None
    api_key: str | None = None
    connect_timeout: Seconds | None = None
    first_byte_timeout: Seconds | None = None
    silence_timeout: Seconds | None = None

    def stated(self) -> dict[str, Any]:
        return {key: value for key in BackendOptions.__struct_fields__ if (value := getattr(self, key)) is not None}


class Device(BackendOptions, frozen=True, kw_only=True):
    """Where one replica runs, and what it has that its server's other replicas do not."""

    id: Name | int
    args: list[Argument] = []
    env: dict[str, Argument] = {}


class Server(BackendOptions, frozen=True, kw_only=True):
    """A command that serves models on `{port}`."""

    models: list[Name] | dict[str, Name]
    command: Annotated[list[Argument], Meta(min_length=1)]
    stop_command: list[Argument] = []
    url: Name = "http://127.0.0.1:{port}"
    name: Name | None = None
    unlisted: bool = False
    devices: list[Name | int | Device] = []
    swap_groups: list[Name] = []
    env: dict[str, Argument] = {}
    inherit: list[str] = []
    cwd: Path | None = None
    on_demand: bool = False
    idle_timeout: Seconds | None = None
    swap_wait: Annotated[float, Meta(ge=0.5)] = 15
    ready_path: Annotated[str, Meta(pattern=r"^(/[!-~]*)?$")] | None = None
    start_timeout: Seconds = 600
    stop_timeout: Seconds = 10
    restart_pause: Seconds = 0.5
