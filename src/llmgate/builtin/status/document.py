"""Serves the page as one document, so that it works under any prefix."""

import functools
import hashlib
from base64 import b64encode
from importlib.resources import files

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Match, Route
from starlette.types import Scope

_SCRIPTS = ("dom", "words", "api", "backends", "traffic", "calls", "call", "capture", "plugins", "account", "main")
"""They are joined in this order, and share one scope."""


class BrowsersRoute(Route):
    """Leaves a request that does not ask for HTML to other routes of the same path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child = super().matches(scope)
        if match is Match.FULL and "text/html" in Headers(scope=scope).get("accept", ""):
            return match, child
        return Match.NONE, {}


async def lead_to_page(request: Request) -> Response:
    """The address is relative, since a proxy may have cut off a prefix. A mount's may end with no slash."""
    last = (request.scope.get("raw_path") or b"").partition(b"?")[0].rpartition(b"/")[2].decode("latin-1")
    return RedirectResponse(f"./{last}/status" if last else "status", headers={"vary": "accept"})


async def serve_page(request: Request) -> Response:
    return HTMLResponse(*_page())


@functools.cache
def _page() -> tuple[str, int, dict[str, str]]:
    """Its policy lets nothing else run or load."""
    style, script = _read("style.css"), '"use strict";\n' + "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    style_hash, script_hash = (b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (style, script))
    policy = (
        f"default-src 'none'; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'; "
        "connect-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
    )
    html = _read("index.html").replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    return html, 200, {"content-security-policy": policy, "referrer-policy": "no-referrer"}


def _read(name: str) -> str:
    return (files("llmgate.builtin.status") / "page" / name).read_text("utf-8")
