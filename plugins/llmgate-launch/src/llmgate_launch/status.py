from enum import StrEnum

from msgspec import Struct


class Phase(StrEnum):
    STOPPED = "stopped"
    WAITING = "waiting for its device"
    STARTING = "starting"
    RUNNING = "running"
    CLOSING = "finishing its calls"
    STOPPING = "stopping"
    PAUSED = "waiting to restart"


class Status(Struct, frozen=True):
    """What a replica's supervisor tells every worker."""

    phase: Phase = Phase.STOPPED
    pid: int | None = None
    port: int | None = None
    """Set only while it can answer."""
    key: str | None = None
    """The API key that was made for this run, if the operator gave none."""
    slots: int | None = 1
    """What it stated. Until it has, one call waits on it and the rest stay in the gateway's queue."""
    starts: int = 0
    failures: int = 0
    """In a row."""
    given_up: bool = False
    """Whether it fails so often that no call should wait for it."""
    failed_to_start_at: float = 0
    error: str = ""
    output: tuple[str, ...] = ()
    """The end of what it printed, when it last failed."""
