import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from llmgate import ConfigError, printable
from llmgate.cli import remote
from llmgate.cli.common import Run

_FILTERS = ("id", "caller", "model", "backend", "outcome", "status", "limit")


def command(parser: ArgumentParser) -> Run:
    """Show what happened to a call, or search a running gateway's recent calls."""
    parser.add_argument("id", nargs="?", help="the gateway's request id, the client's own, or a trace id")
    parser.add_argument("--url", default=remote.DEFAULT_URL, help="the gateway (default: %(default)s)")
    for name in ("caller", "model", "backend"):
        parser.add_argument(f"--{name}", help=f"only calls with this {name}")
    parser.add_argument("--outcome", choices=("ok", "failed", "cancelled", "running"), help="only calls that ended so")
    parser.add_argument("--status", type=int, help="only calls with this HTTP status")
    parser.add_argument("--limit", type=int, default=20, help="the most calls to show (default: %(default)s)")
    parser.add_argument("--captured", action="store_true", help="also print the call's captured prompt and answer")
    remote.add_output(parser)
    return _run


def _run(options: Namespace) -> None:
    if (options.id or "").startswith(("http://", "https://")):
        raise ConfigError("give the gateway's address as --url.")
    if options.captured and not options.id:
        raise ConfigError("--captured needs a call's id.")
    asked = {name: value for name in _FILTERS if (value := getattr(options, name)) is not None}
    data = remote.fetch(options.url, "/admin/calls", asked)
    for call in data["data"] if options.captured else ():
        call["capture"] = remote.fetch(options.url, f"/admin/capture/calls/{call['id']}") if call["captured"] else None
    print(json.dumps(data, indent=2) if options.json else "\n".join(map(printable, _report(data, options.id))))


def _report(data: dict[str, Any], asked_id: str | None) -> Iterator[str]:
    if data["store_away"]:
        yield "The workers' store is away, so these are only one worker's calls since then."
    if not asked_id:
        yield from remote.columns(list(map(_row, data["data"]))) if data["data"] else ["No call matches."]
        return
    for number, call in enumerate(data["data"]):
        yield from [""] * bool(number)
        yield from _in_full(call)
    if not data["texts_shown"] and any(call["outcome"] == "failed" for call in data["data"]):
        yield "Only an admin is shown the text of errors."


def _row(call: dict[str, Any]) -> list[object]:
    return [_moment(call), *remote.call_cells(call)]


def _in_full(call: dict[str, Any]) -> Iterator[str]:
    yield f"{call['id']}: {call['summary']}"
    facts = {
        "Arrived": f"{_moment(call)} at {call['path']}",
        "Caller": call["caller"] and call["caller"] + (f" (team {call['team']})" if call["team"] else ""),
        "Model": call["requested_model"],
        "Client's id": call["client_request_id"],
        "Trace": call["trace_id"],
        "Captured": call["captured"] and "yes; --captured prints it",
    }
    yield from remote.columns([fact for fact in facts.items() if fact[1]])
    yield "Timeline"
    for step in call["timeline"]:
        yield f"  {step['at']:8.3f} s  {step['text']}"
        whose = "The client was told" if step["kind"] == "end" else "The error"
        for detail in [*step["details"], *([f"{whose}: {step['error_text']}"] if step["error_text"] else [])]:
            yield f"{'':16}{detail}"
    if capture := call.get("capture"):
        parts = [(f"Answer ({block['name'] or block['kind']})", block["text"]) for block in capture["answer"]]
        for title, text in [("Request", capture["request"]), *(parts or [("Reply", capture["reply"])])]:
            yield title
            yield from (f"  {line}" for line in text.splitlines())


def _moment(call: dict[str, Any]) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(call["started"]))
