"""What the ledger adds to a call, and the time and memory of a report over many entries. Both are on SQLite."""

import argparse
import asyncio
import contextlib
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.cost import loads
from benchmarks.cost.common import ROUTER_CORE, backends, spread, take_the_other_core
from benchmarks.processes import Process, fetch
from benchmarks.routers import AUTHORIZATION, llmgate_config, router

BASELINE = "no ledger"
SUBJECTS = {BASELINE: None, "ledger": "", "ledger, prepaid": "prepaid = true"}
MEASURES = ("CPU µs a call", "Calls a second", "Median ms, at 50 calls a second")
REPORTS = (
    ("caller,model,backend,day", "table"),
    ("call", "csv"),
)

# Ids are random, as a gateway's are. 100 callers, 3 models and 4 backends, over 30 days.
_FILL = """
PRAGMA synchronous = OFF;
PRAGMA cache_size = -500000;
BEGIN;
WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count})
INSERT INTO ledger_entries (id, kind, caller, day, path, model, outcome, at, amount, waived)
SELECT 'req_' || lower(hex(randomblob(12))), 'call', 'caller-' || (n % 100),
    date('2026-01-01', '+' || (n * 30 / {count}) || ' days'), '/v1/chat/completions', 'model-' || (n % 3), 'ok',
    1767225600 + n * 30.0 * 86400 / {count}, -37800, 0
FROM numbers;
INSERT INTO ledger_shares (entry, attempt, member, backend, owner, model, outcome,
    input_tokens, cached_tokens, output_tokens, amount, estimated)
SELECT id, 0, 'gpu-' || (rowid / 300 % 4), 'gpu-' || (rowid / 300 % 4), 'lab', model, 'ok', 250, 0, 32, 37800, 0
FROM ledger_entries ORDER BY rowid;
COMMIT;
"""


def ledger(folder: Path, options: str) -> str:
    return (
        f"[[plugins]]\nuse = 'ledger'\nurl = 'sqlite:///{folder}/ledger.db'\nspool = '{folder}/spool.db'\n"
        f"prices.bench = {{ input = 0.10, output = 0.40 }}\n{options}\n"
    )


def command(config: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "llmgate", "ledger", *arguments, "--config", str(config)]


def under_load(process: Process, seconds: int, *, has_ledger: bool) -> tuple[float, float]:
    """The CPU time includes posting what the load left in the spool."""
    before = process.cpu_seconds()
    _, rate = loads.request_cost(process, loads.chat(), seconds)
    while has_ledger and not fetch(f"{process.url}/v1/wallet/balance", headers=AUTHORIZATION):
        time.sleep(0.1)
    return (process.cpu_seconds() - before) / (rate * seconds) * 1e6, rate


def measure(options: str | None, urls: list[str], seconds: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "llmgate.toml")
        config.write_text(llmgate_config(urls, plugins="" if options is None else ledger(Path(folder), options)))
        if options:
            subprocess.run(command(config, "credit", "caller-0", "1000"), check=True, capture_output=True)
        with router("llmgate", urls, "bench", smart=False, core=ROUTER_CORE, config=config.read_text()) as process:
            process.wait_for("/v1/chat/completions", loads.chat(), AUTHORIZATION)
            median, _ = asyncio.run(loads.latency(process.port, 50, 1))
            return *under_load(process, seconds, has_ledger=options is not None), median


def calls(rounds: int, seconds: int) -> None:
    results: defaultdict[str, list[tuple[float, float, float]]] = defaultdict(list)
    with backends(2) as urls:
        for _ in range(rounds):
            for subject, options in SUBJECTS.items():
                results[subject].append(measure(options, urls, seconds))
    print(f"| | {' | '.join(SUBJECTS)} |\n{'|---' * (len(SUBJECTS) + 1)}|")
    for index, name in enumerate(MEASURES):
        values = {subject: [result[index] for result in results[subject]] for subject in SUBJECTS}
        ratios = [[a / b for a, b in zip(own, values[BASELINE], strict=True)] for own in values.values()]
        print(f"| {name} | {' | '.join(map(spread, values.values()))} |")
        print(f"| as a ratio | 1 | {' | '.join(map(spread, ratios[1:]))} |")


def report(config: Path, by: str, form: str) -> tuple[int, float, float]:
    """Its lines, its seconds, and the command's peak megabytes."""
    # A child's peak starts from its parent's, so a small process stands between it and this one.
    meter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    began = time.monotonic()
    with tempfile.TemporaryFile() as output:
        asked = [sys.executable, "-c", meter, *command(config, "usage", "--by", by, "--format", form)]
        said = subprocess.run(asked, stdout=output, stderr=subprocess.PIPE, check=True)
        seconds = time.monotonic() - began
        output.seek(0)
        return sum(1 for _ in output), seconds, int(said.stderr) * 1024 / 1e6


def reports(most: int) -> None:
    print("\n| Entries | Report | Lines | Seconds | Peak MB | as a ratio |\n|---|---|---|---|---|---|")
    smallest: dict[str, float] = {}
    for count in (most // 100, most):
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "llmgate.toml")
            config.write_text(ledger(Path(folder), ""))
            Path(folder, "ledger.db").touch()
            subprocess.run(command(config, "balances"), check=True, capture_output=True)  # It makes the tables.
            with contextlib.closing(sqlite3.connect(Path(folder, "ledger.db"), isolation_level=None)) as database:
                database.executescript(_FILL.format(count=count))
            for by, form in REPORTS:
                lines, seconds, peak = report(config, by, form)
                figures = f"{lines:,} | {seconds:.1f} | {peak:.0f} | {peak / smallest.setdefault(by, peak):.2f}"
                print(f"| {count:,} | `--by {by} --format {form}` | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=int, default=2, help="of load, for each subject in each round")
    parser.add_argument("--entries", type=int, default=1_000_000)
    options = parser.parse_args()
    take_the_other_core()
    calls(options.rounds, options.seconds)
    reports(options.entries)


if __name__ == "__main__":
    main()
