"""The gateway's own settings. docs/configuration.md explains each."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]

MIB = 1024 * 1024


class Limits(Struct, frozen=True, kw_only=True):
    header_bytes: Count = 128 * 1024
    body_bytes: Count = 64 * MIB
    nesting: Annotated[int, Meta(ge=1, le=500)] = 200
    event_bytes: Count = 16 * MIB
    reply_bytes: Count = 256 * MIB
    unread_bytes: Count = 32 * MIB
    caller_bytes: Count = 256 * MIB
    memory_bytes: Count = 512 * MIB
    choices: Count = 128
    queue_calls: Annotated[int, Meta(ge=0)] = 4096
    queue_bytes: Count = 1024 * MIB
    wait_seconds: Seconds = 300


class Timeouts(Struct, frozen=True, kw_only=True):
    connect: Seconds = 3
    # A plain reply's first byte follows the whole generation, and some servers open a stream before its prefill.
    first_byte: Seconds = 1800
    silence: Seconds = 900
    headers: Seconds = 30
    upload: Seconds = 60
    client: Seconds = 300


class Team(Struct, frozen=True, kw_only=True):
    models: tuple[str, ...] | None = None
    weight: Annotated[float, Meta(gt=0)] = 1


class Settings(Struct, frozen=True, kw_only=True):
    passthrough: tuple[str, ...] = ("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens")
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    open: bool | None = None
    workers: Count = 1
    forward_headers: tuple[str, ...] = ()
    teams: dict[str, Team] = {}
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
