"""Environment variables inside text. Until the TOML is written each stands between NULs, which no file can hold."""

import re

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
VARIABLE = re.compile(rf"\0({NAME})(:-[^\0]*)?\0")


def variable(name: str, default: str | None = None) -> str:
    return f"\0{name}\0" if default is None else f"\0{name}:-{default}\0"


def is_variable(text: str | None) -> bool:
    return bool(text and VARIABLE.fullmatch(text))


def has_variable(text: str) -> bool:
    return "\0" in text


def spelled(text: str) -> str:
    """As llmgate.toml has it: variables in `${}`, and any other `${` escaped."""
    # A $ just before a variable would read as that escape.
    text = re.sub(rf"\$(?=\0{NAME}(:-[^\0]*)?\0)|(\0[^\0]*\0)", lambda found: found[2] or _DOLLAR, text)
    return VARIABLE.sub(r"${\1\2}", text.replace("${", "$${"))


_DOLLAR = variable("LLMGATE_DOLLAR", "$")
