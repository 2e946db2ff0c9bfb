"""Plays a workload, and sums up its calls."""

import asyncio
from pathlib import Path
from statistics import fmean

from benchmarks.replay.workloads import Job, Send, Workload

FIRST, P99, WHOLE, ALL = "Mean s to first token", "Its p99", "Mean s to the whole answer", "Seconds for all the work"
Figures = dict[str, float]


async def play(workload: Workload, folder: Path, send: Send) -> Figures:
    jobs: list[Job] = []
    now = asyncio.get_running_loop().time

    async def noted(job: Job) -> None:
        job.arrived = now()
        jobs.append(job)
        await send(job)

    await workload(folder, noted)
    served = [job for job in jobs if job.ended and job.caller != "flood"]
    if not served:
        raise SystemExit(f"None of {len(jobs)} calls was answered.")
    waits = sorted(job.first_token - job.arrived for job in served)
    return {
        FIRST: fmean(waits),
        P99: waits[len(waits) * 99 // 100],
        WHOLE: fmean(job.ended - job.arrived for job in served),
        ALL: max(job.ended for job in jobs) - jobs[0].arrived,
        "Lost": sum(not job.ended for job in jobs),
    }


def table(corner: str, rows: dict[str, Figures]) -> str:
    heads = list(next(iter(rows.values())))
    lines = [[corner, *heads], ["---"] * (len(heads) + 1)]
    lines += [
        [name, *(f"{v:.2f}" if isinstance(v, float) else str(v) for v in row.values())] for name, row in rows.items()
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
