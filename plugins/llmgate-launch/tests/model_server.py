"""A simulated model server as a program, with the faults that a launcher must cope with."""

import argparse
import asyncio
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=os.environ.get("PORT"))
parser.add_argument("--model", default="sim")
parser.add_argument("--kind", default="llama.cpp")
parser.add_argument("--slots", type=int, default=4)
parser.add_argument("--api-key", default=os.environ.get("LLAMA_API_KEY"))
parser.add_argument("--device", action="append", default=[], help="notes a clash if another process is on it")
parser.add_argument("--loads-until", type=Path, help="answers 503 until this file exists")
parser.add_argument("--fails-until", type=Path, help="prints and exits until this file exists")
parser.add_argument("--refuses", help="answers 503 at this path")
parser.add_argument("--stubborn", action="store_true", help="ignores SIGTERM, as do its children")
parser.add_argument("--children", action="store_true")
options, others = parser.parse_known_args()

with open("starts", "a") as starts:
    print(json.dumps({"pid": os.getpid(), "argv": sys.argv[1:], "env": dict(os.environ)}), file=starts)
if options.fails_until and not options.fails_until.exists():
    print(*(f"line {number}" for number in range(100)), sep="\n", flush=True)
    sys.stdout.buffer.write(b"10%\r100%\n" + b"x" * 200_000 + b"\n\xff\x1b[2J\n")
    print("arguments:", *sys.argv[1:], os.environ.get("HF_TOKEN"), flush=True)
    sys.exit("out of memory")
for device in ",".join(options.device).split(",") if options.device else ():
    try:
        fcntl.flock(os.open(f"device-{device}", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        Path("clash").touch()
if options.stubborn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if options.children:
    subprocess.Popen(["sleep", "100"])
    # A daemon: in a session of its own, and with its parent gone.
    subprocess.run(["sh", "-c", "sleep 100 &"], start_new_session=True)


async def main():
    import uvicorn
    from starlette.responses import JSONResponse

    from llmgate.testing import Answer, SimulatedServer

    release = asyncio.Event()

    def answer(request):
        text = f"{options.model} from {os.getpid()}"
        return Answer(text, after=1, hold=release) if "hold" in str(request) else Answer(text, delay=0.02)

    server = SimulatedServer(
        [options.model], kind=options.kind, slots=options.slots, api_key=options.api_key, answer=answer
    )

    async def app(scope, receive, send):
        server.loading = bool(options.loads_until and not options.loads_until.exists())
        if scope["path"] == options.refuses:
            return await JSONResponse({}, 503)(scope, receive, send)
        if scope["path"] == "/release":
            release.set()
        if scope["path"] in ("/release", "/counts"):
            return await JSONResponse({"peak": server.peak, "active": server.active})(scope, receive, send)
        await server(scope, receive, send)

    listening = uvicorn.Server(uvicorn.Config(app, port=options.port, lifespan="off", ws="none", log_config=None))
    listening.capture_signals = contextlib.nullcontext
    await listening.serve()


asyncio.run(main())
