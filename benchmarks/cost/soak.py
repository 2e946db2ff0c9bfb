"""Unique prompts, failures and hang-ups, to show that memory and sockets level off."""

import argparse
import asyncio

from benchmarks.cost import loads
from benchmarks.cost.common import ROUTER_CORE, backends, take_the_other_core
from benchmarks.processes import Process, fetch
from benchmarks.routers import AUTHORIZATION, llmgate_config, router

PLUGINS = '[[plugins]]\nuse = "failover"\npause = 0\n[[plugins]]\nuse = "benchmarks.cost.plugins:Tasks"\n'


async def soak(target: Process, calls: int) -> None:
    """One call in 50 fails on every backend, and one in 200 is a stream whose client leaves."""
    numbers, good, failing = iter(range(calls)), loads.chat(), loads.chat(user="fail")

    async def client() -> None:
        streams = await asyncio.open_connection("127.0.0.1", target.port)
        for number in numbers:
            if number % 200 == 1:
                async with loads.open_streams(target, 1, 100_000):
                    continue
            fails = number % 50 == 0
            head = await loads.ask(streams, failing if fails else good)
            assert head.startswith(b"http/1.1 500" if fails else b"http/1.1 200"), head
        streams[1].close()

    await asyncio.gather(*(client() for _ in range(64)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    calls = parser.parse_args().calls
    take_the_other_core()
    with backends(2) as urls:
        config = llmgate_config(urls, "slots = 32", PLUGINS)
        with router("llmgate", urls, "bench", smart=False, core=ROUTER_CORE, config=config) as process:
            process.wait_for("/v1/models", headers=AUTHORIZATION)
            print("| Calls | MB | Tasks | Open files |\n|---|---|---|---|")
            for fifth in range(1, 6):
                asyncio.run(soak(process, calls // 5))
                loads.wait_until_idle(process)
                tasks = (fetch(f"{process.url}/tasks", headers=AUTHORIZATION) or b"").decode()
                files = process.family[0].num_fds()
                print(f"| {calls // 5 * fifth:,} | {process.memory() / 1e6:.0f} | {tasks} | {files} |", flush=True)


if __name__ == "__main__":
    main()
