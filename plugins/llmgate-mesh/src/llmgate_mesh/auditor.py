"""`llmgate mesh audit`: sends each sampled call to a running gateway, and sums up the verdicts by node."""

import contextlib
from collections import Counter, defaultdict, deque
from pathlib import Path

from llmgate import ConfigError
from llmgate_mesh.client import Client, PeerError, decode_json, excerpt
from llmgate_mesh.gateway.audit import Sample, Verdict
from llmgate_mesh.network import ANYWHERE

_TIMEOUT_SECONDS = 900


async def audit(path: Path, gateway: str, key: str, last: int | None) -> int:
    """The exit status: 1 if an answer differed, or if there were calls and none could be replayed."""
    gateway = (gateway if "://" in gateway else f"http://{gateway}").rstrip("/").removesuffix("/v1")
    outcomes: Counter[str] = Counter()
    by_node: dict[str, Counter[str]] = defaultdict(Counter)
    async with contextlib.aclosing(Client(ANYWHERE, key, _TIMEOUT_SECONDS)) as client:
        for number, line in _lines(path, last):
            try:
                sample = decode_json(line, Sample)
            except ValueError as error:  # A crash may have cut one line short.
                print(f"skipped   line {number}: {excerpt(str(error))}")
                outcomes["skipped"] += 1
                continue
            try:
                verdict = (await client.request("POST", f"{gateway}/admin/mesh/audit", line)).read(Verdict)
            except PeerError as error:
                raise ConfigError(f"asking the gateway failed: {error}.") from None
            print(excerpt(f"{verdict.outcome:8}  {sample.id} on {sample.backend}, {verdict.detail}"))
            for counts in (outcomes, *(by_node[node] for node in sample.nodes)):
                counts[verdict.outcome] += 1
    for node, counts in sorted(by_node.items(), key=lambda item: (-item[1]["differed"], item[1]["agreed"], item[0])):
        print(f"Node {excerpt(node)}: {_summary(counts)}")
    print(f"In all: {_summary(outcomes)}")
    return int(bool(outcomes["differed"] or (outcomes["skipped"] and not outcomes["agreed"])))


def _lines(path: Path, last: int | None) -> deque[tuple[int, bytes]]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    return deque(((number, line) for number, line in enumerate(lines, 1) if line.strip()), maxlen=last)


def _summary(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("differed", "agreed", "skipped"))
