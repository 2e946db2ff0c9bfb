"""What the stand-ins for the providers share: faults on demand, and a simulated model to run their lines."""

import json
from collections import Counter, defaultdict, deque

import httpx
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router

from llmgate.testing import Answer, SimulatedServer

KEY = "sk-provider-0123456789"


def question_in(body):
    """The last text of a request, in any provider's format."""
    said = body.get("messages") or body.get("contents") or body["input"]
    while not isinstance(said, str):
        if isinstance(said, list):
            said = said[-1]
        else:
            inner = ("content", "parts", "text", "functionResponse", "response", "output")
            said = next((said[name] for name in inner if name in said), "")
    return said


def jsonl(lines):
    return "".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines).encode()


class StandIn:
    """`faults[step]` holds what goes wrong next: a status, an error or "reset", in a list if the step is done first.

    A subclass has `requests`, the bodies in each job, and `files`, which is all that it stores of them.
    """

    model = "theirs"
    kind = "openai"

    def __init__(self, routes):
        self.replies = {}
        """An `Answer` or a `Refusal` for a question. Any other is answered with itself."""
        self.held = False
        self.faults = defaultdict(deque)
        self.gates = {}
        self.asked = Counter()
        self.polled = set()
        self.app = Router([Route(path, self._guarded(step), methods=[verb]) for verb, path, step in routes])
        self.server = SimulatedServer([self.model, "sim"], kind=self.kind, strict=True, slots=None, answer=self.reply)

    @property
    def jobs(self):
        """The questions in each job."""
        return [list(map(question_in, bodies)) for bodies in self.requests]

    def options(self, url, folder):
        """Those of `deferred` that lead here."""
        return {"url": url, "api_key": KEY, "models": {"big": self.model, "sim": "sim"}}

    def reply(self, body):
        return self.replies.get(question := question_in(body), Answer(question))

    async def run(self, path, body, headers=None):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.server), trust_env=False) as client:
            return await client.post(f"http://model{path}", json=body, headers=headers)

    def admits(self, request):
        return request.headers.get("authorization") == f"Bearer {KEY}"

    def error(self, status, message):
        return JSONResponse({"error": {"message": message}}, status)

    def _guarded(self, step):
        async def endpoint(request):
            await request.body()
            self.asked[name := step.__name__] += 1
            self.polled |= {request.url.path} if name == "poll" else set()
            fault = self.faults[name].popleft() if self.faults[name] else None
            if not self.admits(request):
                fault = 401
            reply = await step(request) if fault is None or isinstance(fault, list) else None
            if name in self.gates:
                await self.gates[name].wait()
            fault = fault[0] if isinstance(fault, list) else fault
            if fault == "reset":
                raise ConnectionResetError
            if isinstance(fault, Response):
                return fault
            if isinstance(fault, dict):
                return JSONResponse({"error": fault}, 400)
            if fault == "page":
                return Response("<html>Welcome</html>")
            key = request.headers.get("authorization") or request.headers.get("x-api-key")
            return reply if fault is None else self.error(fault, f"No {name} for {key}.")

        return endpoint
