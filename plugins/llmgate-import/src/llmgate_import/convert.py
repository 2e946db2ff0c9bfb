"""Tells the two formats apart, and puts the result together."""

from pathlib import Path

from llmgate import ConfigError
from llmgate_import import report, toml
from llmgate_import.litellm import settings as litellm
from llmgate_import.llama_swap import settings as llama_swap
from llmgate_import.reading import read
from llmgate_import.result import Result


def convert(path: Path) -> tuple[str, str]:
    """The TOML and the report."""
    root = read(path)
    result = Result([root])
    if root.fields.keys() & litellm.SECTIONS:
        source, hints = "LiteLLM", litellm.HINTS
        litellm.convert(path, result)
    elif root["models"].fields or root["peers"].fields:
        source, hints = "llama-swap", llama_swap.HINTS
        llama_swap.convert(root, result)
    else:
        raise ConfigError(f"{path}: it has neither LiteLLM's `model_list` nor llama-swap's `models` at its top level.")
    config = result.config()
    lines = report.lines(source, result, config, hints)
    comments = "".join(f"# {line}".rstrip() + "\n" for line in lines)
    return f"{comments}\n{toml.dumps(config)}", "\n".join(lines)
