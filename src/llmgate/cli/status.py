import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from llmgate import ConfigError, printable
from llmgate.cli.common import Run
from llmgate.upstream.address import Address

KEY_VARIABLE = "LLMGATE_KEY"
_MOST_CALLS = 10


def command(parser: ArgumentParser) -> Run:
    """Show what a running gateway is doing, as its status page does."""
    parser.epilog = f"If the gateway has an authenticator, put an admin's key in {KEY_VARIABLE}."
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:4000", help="the gateway (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print the data as it came")
    return _run


def _run(options: Namespace) -> None:
    data = _fetch(options.url)
    print(json.dumps(data, indent=2) if options.json else "\n".join(map(printable, _report(data))))


def _fetch(url: str) -> dict[str, Any]:
    import httpx

    address = Address.parse(url.strip().rstrip("/").removesuffix("/status"))
    origin, key = f"{address.scheme}://{address.authority}", os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{KEY_VARIABLE} holds characters that no key has.")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        reply = httpx.get(origin + address.locate("/admin/status"), headers=headers, trust_env=False)
    except httpx.HTTPError as error:
        raise ConfigError(f"no gateway answers at {origin}: {error}") from None
    if reply.status_code in (401, 403):
        raise ConfigError(f"the gateway answered {reply.status_code}. Put an admin's key in {KEY_VARIABLE}.")
    if reply.status_code != 200 or not reply.content.startswith(b'{"version"'):
        raise ConfigError(f"{origin} answered {reply.status_code}, with no status. If it is mounted, add its prefix.")
    data: dict[str, Any] = reply.json()
    return data


def _report(data: dict[str, Any]) -> Iterator[str]:
    yield f"llmgate {data['version']}, worker {data['worker']}"
    yield "Backends"
    yield from _columns([_backend(backend) for backend in data["backends"]])
    yield f"Queue: {sum(data['queue'].values())} waiting"
    yield from _columns(list(data["queue"].items()))
    for label, seconds in (("Last minute", 60), ("Last 15 minutes", 900)):
        yield f"{label}: {_summary([period for period in data['history'] if period['start'] > data['now'] - seconds])}"
    yield "Recent calls"
    yield from _columns([_call(call) for call in data["calls"][:_MOST_CALLS]])
    yield "Chain"
    yield from _columns([(hook, " > ".join(names) or "none") for hook, names in data["chain"].items()])
    for name, report in data["plugins"].items():
        yield f"Plugin {name}"
        rows = report.items() if isinstance(report, dict) else [("", report)]
        yield from _columns([(key, json.dumps(value, ensure_ascii=False)) for key, value in rows])


def _backend(backend: dict[str, Any]) -> Sequence[object]:
    limit = f"of {backend['slots']} slots" if backend["slots"] and not backend["on_demand"] else "in flight"
    if backend["kv_tokens"]:
        limit += f", {backend['tokens_in_use']:,} of {backend['kv_tokens']:,} tokens"
    models = ", ".join(backend["models"][:5]) + ", ..." * (len(backend["models"]) > 5)
    return backend["name"], backend["state"], f"{backend['in_flight']} {limit}", backend["url"], models, backend["note"]


def _call(call: dict[str, Any]) -> Sequence[object]:
    began = time.strftime("%H:%M:%S", time.localtime(call["started"]))
    first = "" if call["first_event"] is None else f"{call['first_event']:.2f} s"
    said = [call[name] or "-" for name in ("status", "caller", "requested_model", "backend")]
    waited = f"; waited {call['waited']:.2f} s ({call['waited_for']})" if call["waited_for"] else ""
    return began, *said, first, (call["error"] or call["why"]) + waited


def _summary(periods: list[dict[str, Any]]) -> str:
    calls, failed, prompt, cached = (
        sum(period[name] for period in periods) for name in ("calls", "failed", "prompt_tokens", "cached_tokens")
    )
    said = f"{calls} calls, {failed} failed"
    if prompt:
        said += f", {cached / prompt:.0%} of prompt tokens from a cache"
    if slowest := [period["first_token_p95"] for period in periods if period["first_token_p95"] is not None]:
        said += f", p95 to first token at worst {max(slowest):.2f} s"
    return said


def _columns(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 40) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
