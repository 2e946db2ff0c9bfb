"""`llmgate batch`: runs a file of requests through a gateway's Batch API."""

import hashlib
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from llmgate import ConfigError, Limits, printable
from llmgate_batch.batches.jsonl import BadLineError, endpoint_of, numbered_lines, parse
from llmgate_batch.batches.objects import ENDPOINTS, FINAL_STATUSES
from llmgate_batch.client import KEY_VARIABLE, Client, UnavailableError

BatchJson = dict[str, Any]

# In a job's metadata. It lets the same command find the job again, from any machine, with no file of its own.
_DIGEST = "llmgate_input_sha256"
_FIRST_POLL, _LONGEST_POLL = 0.1, 1


def batch(parser: ArgumentParser) -> Callable[[Namespace], int]:
    """Run a JSONL file of requests on a gateway's spare slots."""
    parser.epilog = f"If the gateway has an authenticator, put your key in {KEY_VARIABLE}."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    run = actions.add_parser("run", help="submit a file, or attach to its job, and write the results")
    run.add_argument("file", type=Path, metavar="FILE")
    run.add_argument("--new", action="store_true", help="start a job even if this file has one")
    run.add_argument("--within", default="24h", metavar="TIME", help="the completion window (default: %(default)s)")
    attach = actions.add_parser("attach", help="follow a job by its id, and write the results")
    cancel = actions.add_parser("cancel", help="stop a job; what has finished is kept")
    for action in (attach, cancel):
        action.add_argument("id", metavar="ID")
    for action in (run, attach):
        action.add_argument("--output", "-o", type=Path, help="where the answers go (default: NAME.results.jsonl)")
    for action, act in ((run, _run), (attach, _attach), (cancel, _cancel)):
        action.add_argument("--url", default="http://127.0.0.1:4000", help="the gateway (default: %(default)s)")
        action.set_defaults(act=act)
    return _main


def _main(options: Namespace) -> int:
    try:
        with closing(Client(options.url)) as client:
            return int(options.act(client, options))
    except OSError as error:
        raise ConfigError(f"{error.filename or 'a file'}: {error.strerror or error}.") from None


def _run(client: Client, options: Namespace) -> int:
    source: Path = options.file
    with source.open("rb") as file:
        if not file.seekable():
            raise ConfigError(f"{source} must be a file, not a pipe.")
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    output = _check_output_path(options.output or source.with_suffix(".results.jsonl"))
    job = None if options.new else _earlier_job(client, digest)
    if job is None:
        job = client.create(client.upload(source), _endpoint(source), options.within, {_DIGEST: digest})
        _log(f"Started {job['id']}.")
    else:
        _log(f"Attached to {job['id']}, which was made from this file. Use --new to start another.")
    return _collect(client, job, output)


def _attach(client: Client, options: Namespace) -> int:
    job = client.batch(options.id)
    return _collect(client, job, _check_output_path(options.output or Path(Path(f"{options.id}.results.jsonl").name)))


def _cancel(client: Client, options: Namespace) -> int:
    job = client.cancel(options.id)
    _log(f"{job['id']} is {job['status']}. `llmgate batch attach {job['id']}` writes what has finished.")
    return 0


def _check_output_path(output: Path) -> Path:
    """Checked first, so that a night's work does not end with nowhere to go."""
    for path in (output, _errors_beside(output)):
        if path.exists():
            raise ConfigError(f"{path} exists. Remove it, or name another file with --output.")
    output.touch()
    output.unlink()
    return output


def _errors_beside(output: Path) -> Path:
    return output.parent / f"{output.stem.removesuffix('.results')}.errors.jsonl"


def _earlier_job(client: Client, digest: str) -> BatchJson | None:
    latest = next((job for job in client.batches() if (job.get("metadata") or {}).get(_DIGEST) == digest), None)
    if latest is None or latest["status"] in ("failed", "cancelling", "cancelled"):
        return None
    results = filter(None, (latest.get("output_file_id"), latest.get("error_file_id")))
    return latest if all(map(client.has_file, results)) else None


def _endpoint(source: Path) -> str:
    """That of the first line which names one. The gateway names any line that is wrong."""
    with closing(numbered_lines(source, Limits().body_bytes)) as lines:
        for _, text in lines:
            with suppress(BadLineError):
                if (endpoint := endpoint_of(parse(text).get("url", ENDPOINTS[0]))) in ENDPOINTS:
                    return endpoint
    return ENDPOINTS[0]


def _collect(client: Client, job: BatchJson, output: Path) -> int:
    try:
        job = _follow(client, job)
        for problem in (job.get("errors") or {}).get("data") or ():
            _log(problem["message"])
        counts = job["request_counts"]
        files = [
            (job.get("output_file_id"), output, f"{counts['completed']} answered"),
            (job.get("error_file_id"), _errors_beside(output), f"{counts['failed']} not answered"),
        ]
        client.download({path: file_id for file_id, path, _ in files if file_id})
    except KeyboardInterrupt:
        _log(f"The job goes on. Run the same command to attach again, or stop it: llmgate batch cancel {job['id']}")
        raise
    _log(f"{job['id']}: {job['status']}.")
    for file_id, path, summary in files:
        if file_id:
            _log(f"{summary}: {path}")
    return 0 if job["status"] == "completed" and not counts["failed"] else 1


def _follow(client: Client, job: BatchJson) -> BatchJson:
    pause, state, told = _FIRST_POLL, job["status"], None
    with tqdm(unit="line", initial=_done(job), disable=None, dynamic_ncols=True) as bar:
        while True:
            bar.total = job["request_counts"]["total"] or None
            bar.update(_done(job) - bar.n)
            bar.set_postfix_str(printable(f"{state}, {job['request_counts']['failed']} failed"))
            if job["status"] in FINAL_STATUSES:
                return job
            if bar.disable and state != told:  # There is no terminal, so a log gets each change.
                _log(f"{job['id']}: {(told := state)}.")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL)
            try:
                job = client.batch(job["id"])
                state = job["status"]
            except UnavailableError:
                state = "waiting for the gateway"


def _done(job: BatchJson) -> int:
    return int(job["request_counts"]["completed"] + job["request_counts"]["failed"])


def _log(text: str) -> None:
    print(printable(text), file=sys.stderr)
