"""Draws docs/status.png: the status page of a simulated pool, after two minutes of conversations."""

import asyncio
import random
import shutil
from pathlib import Path
from typing import Literal

from playwright.async_api import async_playwright

from llmgate import fan_out
from llmgate.testing import Rig, SimulatedServer, rig

DOCS = Path(__file__).parent.parent / "docs"
CALLERS = ("web", "web", "web", "agents", "agents", "nightly")


async def converse(test: Rig, caller: str) -> None:
    while True:
        messages = []
        for _ in range(random.randint(3, 8)):
            messages.append({"role": "user", "content": " ".join(map(str, random.choices(range(999), k=300)))})
            await test.chat(model="qwen3", messages=messages, stream=True, headers={"x-api-key": caller})
            await asyncio.sleep(random.uniform(0, 1))


async def main() -> None:
    keys = [{"name": name, "key": name, "admin": name == "ops"} for name in {*CALLERS, "ops"}]
    kinds: dict[str, Literal["llama.cpp", "vllm"]] = {
        "gpu-a": "llama.cpp",
        "gpu-b": "llama.cpp",
        "gpu-c": "vllm",
        "gpu-d": "vllm",
    }
    servers = [
        (SimulatedServer(["qwen3"], kind=kind, slots=4, prefill_rate=2500, decode_rate=4), {"name": name, "slots": 4})
        for name, kind in kinds.items()
    ]
    async with rig(*servers, plugins=[{"use": "auth", "keys": keys}]) as test, fan_out() as tasks:
        for caller in CALLERS * 3:
            tasks.start_soon(converse, test, caller)
        await asyncio.sleep(70)
        await test.sockets[3].kill()
        await asyncio.sleep(50)
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = await browser.new_page(
                viewport={"width": 1200, "height": 640}, extra_http_headers={"x-api-key": "ops"}
            )
            await page.goto(f"{test.url}/status")
            await page.wait_for_selector("#calls tr")
            await page.screenshot(path=DOCS / "status.png")
            await browser.close()


if __name__ == "__main__":
    asyncio.run(main())
