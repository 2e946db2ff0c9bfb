"""One module for each kind of server. No other code tests which kind a backend is."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from llmgate.backends.kinds import anthropic, azure, gemini, llamacpp, ollama, openai, sglang, vllm
from llmgate.backends.kinds.base import ServerKind
from llmgate.upstream.failures import Wordings

UNRECOGNISED = openai.OpenAI()
BUILT_IN: dict[str, ServerKind] = {
    kind.name: kind
    for kind in (
        *(llamacpp.LlamaCpp(), vllm.Vllm(), ollama.Ollama(), sglang.Sglang()),
        *(UNRECOGNISED, anthropic.Anthropic(), azure.Azure(), gemini.Gemini()),
    )
}


def kind_at(host: str) -> str | None:
    """A hosted API must be known before it is asked anything, since its kind says how to send the key."""
    return next((name for name, kind in BUILT_IN.items() if any(fnmatchcase(host, own) for own in kind.hosts)), None)


def all_wordings(kinds: Iterable[ServerKind]) -> Wordings:
    """Every kind's wordings apply to every backend, since a proxy passes on the words of the server behind it."""
    rows = [[getattr(kind, f"{name}_wordings") for name in Wordings._fields] for kind in kinds]
    patterns = ("|".join(wording for own in column for wording in own) or "(?!)" for column in zip(*rows, strict=True))
    return Wordings(*(re.compile(pattern, re.IGNORECASE) for pattern in patterns))
