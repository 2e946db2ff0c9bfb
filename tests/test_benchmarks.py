"""Runs each benchmark briefly on llmgate alone, so that none can rot. No time is asserted."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llmgate.testing import Hardware, SimulatedServer, serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks pin processes to cores, on Linux")


def run(module, arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_routing(tmp_path):
    files = f"--output {tmp_path / 'runs.json'} --chart {tmp_path / 'chart.svg'}"
    said = run(
        "routing", f"--routers llmgate --workloads conversations --loads 0.9 --seeds 1 --seconds 3 --lanes 1 {files}"
    )
    assert "| conversations | 90% |" in said
    assert " 0 failed" in said
    assert (tmp_path / "chart.svg").exists()


@pytest.mark.skipif(shutil.which("wrk") is None, reason="needs wrk on PATH: apt-get install wrk")
def test_cost():
    said = run("cost", "--subjects llmgate --rounds 1 --seconds 1 --streams 200")
    assert all(f"| {measure}" in said for measure in ("CPU µs, chunk", "CPU µs, 400 KB", "KB for each open stream"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "arguments", "shows"),
    [
        ("cost.soak", "--calls 5000", "| 5,000 |"),
        ("cost.tokens", "--subjects llmgate --rounds 1 --seconds 0.3 --most-streams 4", "| llmgate |"),
        ("shared_state", "--rounds 1 --seconds 1", "redis"),
        ("ledger", "--rounds 1 --seconds 1 --entries 2000", "prepaid"),
        ("mesh", "--rounds 1 --tokens 4", "tokens"),
    ],
)
def test_the_others(module, arguments, shows):
    assert shows in run(module, arguments).lower()


@pytest.fixture
def traces(tmp_path):
    """Made up, in the formats of the public traces."""
    rows = [
        {
            "timestamp": 400 * n,
            "input_length": 2000,
            "output_length": 20,
            "hash_ids": [0, 1 + n % 9, 20 + n % 9, 50 + n],
        }
        for n in range(40)
    ]
    (tmp_path / "mooncake-conversation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    requests = [
        {"type": "n", "in": 512 * n, "out": 5, "hash_ids": list(range(8 * n)), "think_time": 0} for n in range(1, 13)
    ]
    session = {"id": "t", "block_size": 64, "tool_tokens": 600, "system_tokens": 100, "requests": requests}
    (tmp_path / "trace_1.json").write_text(json.dumps(session))
    return tmp_path


def test_replay(traces):
    assert run("replay.convert", f"{traces} {traces}") == "1 conversations\n"
    assert json.loads((traces / "coding-agents.jsonl").read_text())["turns"][-1]["hash_runs"] == [[1, 12]]
    said = run("replay", f"{traces} --scenarios chat agents --chart {traces / 'chart.svg'}")
    assert [line.split(" | ")[5] for line in said.splitlines() if line.startswith("| llmgate |")] == ["0", "0"]
    assert (traces / "chart.svg").exists()


async def test_the_benchmarks_for_real_servers(traces):
    server = SimulatedServer(kind="vllm", hardware=Hardware(prefill_rate=1e6, step_seconds=0.001))
    async with serve(server, lifespan="off") as served:
        said = await asyncio.to_thread(run, "replay.real", f"{traces} {served.url} --model sim --speed 20")
        assert said.strip().endswith("| 0 |")
        assert len(server.requests) == 40
        said = await asyncio.to_thread(run, "replay.flood", f"{served.url} --model sim --after 0")
        assert "| Through llmgate, from another caller |" in said
