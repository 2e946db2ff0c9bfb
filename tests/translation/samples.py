"""For each client, a valid request that uses nearly all that translation reads."""

from tests.support import HELLO
from tests.translation.asking import IMAGE_BLOCK, called, results, text, tools, user, with_effort, with_schema
from tests.translation.backends import PNG, PNG_URL, SCHEMA

_MARK = {"cache_control": {"type": "ephemeral"}}
_PDF = "JVBERi0xLjQK"
_DOCUMENTS = [
    {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "Words."}},
    {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": _PDF}},
    {"type": "search_result", "source": "notes", "title": "B", "content": [text("Found.")]},
]
_MESSAGES = {
    "system": [text("Be brief.", **_MARK)],
    "messages": [
        user([text("Hello"), IMAGE_BLOCK, *_DOCUMENTS]),
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("Looking.")]},
        *called("messages", "a"),
        *results("messages", ("a", [text("Cold."), {"type": "tool_reference", "tool_name": "book"}])),
        {"role": "system", "content": "A note."},
    ],
    "tools": [*tools("messages", "look"), tools("messages", "book")[0] | {"defer_loading": True}],
    "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "output_config": with_schema("messages")["output_config"] | {"effort": "low"},
    "stop_sequences": ["END"],
    "temperature": 1,
    "metadata": {"user_id": "u"},
}
_PARTS = [
    {"type": "input_text", "text": "Hello"},
    {"type": "input_image", "image_url": PNG_URL, "detail": "low"},
    {"type": "input_file", "filename": "a.pdf", "file_data": f"data:application/pdf;base64,{_PDF}"},
]
RESPONSES_TOOLS = [
    *tools("responses", "look"),
    {"type": "namespace", "name": "notes", "description": "Notes.", "tools": tools("responses", "read")},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": ".*"}},
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA},
    {"type": "web_search"},
]
_RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "user", "content": _PARTS},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "encrypted_content": "foreign"},
        {"type": "function_call", "call_id": "a", "name": "read", "namespace": "notes", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+1"},
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {}},
        *results("responses", ("a", "Cold.")),
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
        {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": []},
    ],
    "tools": RESPONSES_TOOLS,
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "look"}]},
    "text": with_schema("responses")["text"] | {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "max_output_tokens": 4096,
    "parallel_tool_calls": False,
    "metadata": {"a": "b"},
    "temperature": 1,
    **with_effort("responses"),
}
_FILE = {"type": "file", "file": {"file_data": _PDF}}
_CHAT = {
    "messages": [
        {"role": "system", "content": [text("Be brief.", **_MARK)]},
        user([text("Hello"), {"type": "image_url", "image_url": {"url": PNG_URL}}, _FILE]) | {"name": "ann"},
        called("chat", "a")[0] | {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
        *results("chat", ("a", "Cold.")),
    ],
    "tools": [tools("chat", "look")[0] | _MARK],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "max_tokens": 4096,
    "stop": ["END"],
    "temperature": 1,
    "n": 1,
    **with_schema("chat"),
    **with_effort("chat"),
}
_SETTINGS = {"options": {"temperature": 0, "num_predict": 4096, "stop": ["END"]}, "think": True, "format": SCHEMA}
_OLLAMA = {
    "messages": [
        HELLO[0] | {"images": [PNG]},
        called("ollama", "a")[0] | {"thinking": "Hm."},
        {"role": "tool", "tool_name": "look", "tool_call_id": "a", "content": "Cold."},
    ],
    "tools": tools("ollama", "look"),
    **_SETTINGS,
}
_GENERATE = {"system": "Be brief.", "prompt": "Hello", "images": [PNG], **_SETTINGS}

SAMPLES = {"messages": _MESSAGES, "responses": _RESPONSES, "chat": _CHAT, "ollama": _OLLAMA, "generate": _GENERATE}
