import json
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from llmgate import printable
from llmgate.cli import remote
from llmgate.cli.common import Run

_MOST_CALLS = 10
_MOST_MODELS = 5
_OUTAGE_SECONDS = 3600


def command(parser: ArgumentParser) -> Run:
    """Show what a running gateway is doing, as its status page does."""
    parser.add_argument("url", nargs="?", default=remote.DEFAULT_URL, help="the gateway (default: %(default)s)")
    remote.add_output(parser)
    return _run


def _run(options: Namespace) -> None:
    data = remote.fetch(options.url, "/admin/status")
    if "calls" in data["chain"]["observe"]:
        data["calls"] = remote.fetch(options.url, "/admin/calls", {"limit": data["recent_calls"]})["data"]
    print(json.dumps(data, indent=2) if options.json else "\n".join(map(printable, _report(data))))


def _report(data: dict[str, Any]) -> Iterator[str]:
    yield f"llmgate {data['version']}, worker {data['worker']}"
    yield "Backends"
    yield from remote.columns([_backend(backend, data["now"]) for backend in data["backends"]])
    yield f"Queue: {sum(data['queue'].values())} waiting"
    yield from remote.columns([_waiting(group, data["now"]) for group in data["queue_by_model"]])
    if data["queue"]:
        yield "  From " + ", ".join(f"{caller} ({calls})" for caller, calls in data["queue"].items())
    yield f"Last minute: {_summary(data['last_minute'])}"
    yield f"Last 15 minutes: {_summary(data['last_15_minutes'])}"
    yield "Recent calls" if "calls" in data else "Recent calls: none are kept, because the calls plugin is disabled"
    yield from remote.columns([_call(call) for call in data.get("calls", [])[:_MOST_CALLS]])
    yield "Chain"
    yield from remote.columns([(hook, " > ".join(names) or "none") for hook, names in data["chain"].items()])
    for name, report in data["plugins"].items():
        yield f"Plugin {name}"
        rows = report.items() if isinstance(report, dict) else [("", report)]
        yield from remote.columns([(key, json.dumps(value, ensure_ascii=False)) for key, value in rows])


def _backend(backend: dict[str, Any], now: float) -> Sequence[object]:
    use = [_slot_use(**row) for row in backend["slot_use"]] or ["no model loaded"]
    if backend["kv_tokens"]:
        use.append(f"{backend['tokens_in_use']:,} of {backend['kv_tokens']:,} tokens")
    models = ", ".join(backend["models"][:_MOST_MODELS]) + ", ..." * (len(backend["models"]) > _MOST_MODELS)
    notes = [backend["note"]]
    if ended := [outage for outage in backend["outages"] if (outage["ended"] or 0) > now - _OUTAGE_SECONDS]:
        earlier = f", and {len(ended) - 1} times before" if len(ended) > 1 else ""
        notes.append(f"was {ended[0]['state']} until {_clock(ended[0]['ended'])}{earlier}")
    return backend["name"], backend["state"], "; ".join(use), backend["url"], models, "; ".join(filter(None, notes))


def _slot_use(model: str | None, in_flight: int, slots: int | None) -> str:
    use = (
        f"{in_flight} of {slots} slots{', full' * (in_flight >= slots)}" if slots else f"{in_flight} running, no limit"
    )
    return f"{model}: {use}" if model else use


def _waiting(group: dict[str, Any], now: float) -> Sequence[object]:
    reasons = f" ({', '.join(group['waits_for'])})" if group["waits_for"] else ""
    oldest = f"the oldest came {now - group['oldest']:.1f} s ago"
    return group["model"] or "any model", f"{group['calls']} waiting{reasons}", oldest


def _call(call: dict[str, Any]) -> Sequence[object]:
    return _clock(call["started"]), *remote.call_cells(call)


def _summary(window: dict[str, Any]) -> str:
    said = f"{window['calls']} calls, {window['failed']} failed, {window['cancelled']} cancelled"
    if window["prompt_tokens"]:
        said += f"; {window['cached_tokens'] / window['prompt_tokens']:.0%} of prompt tokens from a cache"
    if window["first_token_p50"] is not None:
        said += f"; first token: median {window['first_token_p50']:.2f} s, p95 {window['first_token_p95']:.2f} s"
    return said


def _clock(unix_time: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix_time))
