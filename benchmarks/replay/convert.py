"""Writes coding-agents.jsonl from the `traces` folder of WEKA's kv-cache-tester, whose blocks are smaller than ours."""

import argparse
import json
from itertools import takewhile
from pathlib import Path
from typing import Any

from benchmarks.replay.workloads import BLOCK

_LONGEST_PROMPT, _FEWEST_TURNS, _MOST_TURNS = 128_000, 5, 60


def session_of(trace: dict[str, Any]) -> dict[str, Any]:
    requests = takewhile(lambda request: request["in"] <= _LONGEST_PROMPT, trace["requests"])
    group, turns = BLOCK // trace["block_size"], []
    numbers: dict[tuple[int, ...], int] = {}
    for request in list(requests)[:_MOST_TURNS]:
        ids, number = request["hash_ids"], 0
        runs: list[list[int]] = []
        for end in range(group, len(ids) + 1, group):
            number = numbers.setdefault((number, *ids[end - group : end]), len(numbers) + 1)
            if runs and runs[-1][1] == number - 1:
                runs[-1][1] = number
            else:
                runs.append([number, number])
        lengths = {"input_length": request["in"], "output_length": request["out"]}
        turns.append({"think": request.get("think_time") or 0, **lengths, "hash_runs": runs})
    return {"id": trace["id"], "preamble": trace["tool_tokens"] + trace["system_tokens"], "turns": turns}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay.convert", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("traces", type=Path, help="the folder to write to")
    given = parser.parse_args()
    traces = (json.loads(path.read_bytes()) for path in sorted(given.source.glob("trace_*.json")))
    sessions = [session_of(each) for each in traces if all(r["type"] != "subagent" for r in each["requests"])]
    lines = [json.dumps(session) + "\n" for session in sessions if len(session["turns"]) >= _FEWEST_TURNS]
    if not lines:
        parser.error(f"{given.source} has no trace_*.json with {_FEWEST_TURNS} turns or more.")
    (given.traces / "coding-agents.jsonl").write_text("".join(lines))
    print(f"{len(lines)} conversations")


if __name__ == "__main__":
    main()
