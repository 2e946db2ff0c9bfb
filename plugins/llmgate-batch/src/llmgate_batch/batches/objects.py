"""Files and batches, as the API shows them and the store keeps them."""

import secrets
import time
from typing import Literal

from msgspec import Struct, field

from llmgate import Caller

FinalStatus = Literal["completed", "failed", "expired", "cancelled"]
Status = Literal["validating", "in_progress", "finalizing", "cancelling"] | FinalStatus
FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")

_PATHS = ("chat/completions", "completions", "embeddings", "responses", "messages", "rerank", "images/generations")
ENDPOINTS = tuple(f"/v1/{path}" for path in _PATHS)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a page can follow one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class Options(Struct, frozen=True):
    """docs/batch.md explains each of these."""

    max_lines: int
    max_bytes: int
    min_free_bytes: int
    keep: float
    leave_free: int
    lines_at_once: int | None
    jobs_at_once: int
    max_jobs: int


class File(Struct, kw_only=True):
    id: str
    object: str = "file"
    bytes: int
    filename: str
    purpose: str
    created_at: int
    expires_at: int
    status: str = "processed"


class Problem(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Problems(Struct):
    data: list[Problem]
    object: str = "list"


class Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class Tokens(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Batch(Struct, kw_only=True):
    id: str
    object: str = "batch"
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    status: Status = "validating"
    request_counts: Counts = field(default_factory=Counts)
    usage: Tokens | None = None
    errors: Problems | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    def set_status(self, status: Status) -> None:
        self.status = status
        setattr(self, f"{status}_at", now())


class JobSettings(Struct):
    """What running a batch takes, beyond what its owner is shown."""

    owner: Caller
    revocable: bool
    """Whether an authenticator could look the owner up by name when the batch was made."""
    keep_output: float
