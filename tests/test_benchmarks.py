"""Runs each benchmark briefly on llmgate alone, so that none can rot. No time is asserted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
        ("shared_state", "--rounds 1 --seconds 1", "redis"),
        ("ledger", "--rounds 1 --seconds 1 --entries 2000", "prepaid"),
        ("mesh", "--rounds 1 --tokens 4", "tokens"),
    ],
)
def test_the_others(module, arguments, shows):
    assert shows in run(module, arguments).lower()
