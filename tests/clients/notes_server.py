"""An MCP server on standard input and output, with one tool."""

import json
import sys

LOOK = {
    "name": "look",
    "description": "Looks up the note on a topic.",
    "inputSchema": {"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]},
    "annotations": {"readOnlyHint": True},  # Codex asks for approval of any other tool.
}
NOTES = {"trees": "The third word is medlar."}


def outcome(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "tools/list":
        return {"result": {"tools": [LOOK]}}
    if method == "tools/call":
        return {"result": {"content": [{"type": "text", "text": NOTES[params["arguments"]["topic"]]}]}}
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            reply = {"jsonrpc": "2.0", "id": message["id"], **outcome(message["method"], message.get("params"))}
            print(json.dumps(reply), flush=True)
