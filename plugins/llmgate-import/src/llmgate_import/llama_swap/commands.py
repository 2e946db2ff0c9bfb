"""Splits a command into words as llama-swap does, and takes the secrets out. No shell reads it there either."""

import re

from llmgate_import.llama_swap.macros import without_comments
from llmgate_import.secrets import Secrets
from llmgate_import.setting import Setting
from llmgate_import.variables import is_variable

# shlex cannot do either: it keeps the backslash of "\$", and knows nothing of Windows's rules.
_POSIX = re.compile(r"""'(?P<plain>[^']*)'|"(?P<quoted>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)|[^\s'"\\]+""", re.DOTALL)
_WINDOWS = re.compile(r'"(?P<quoted>(?:\\"|[^"])*)"|\\(?P<escaped>")|[^\s"]')
_WINDOWS_SIGN = re.compile(r"""(?i)^\s*("[^"]*|\S*)\.(exe|bat|cmd)\b|(^|[\s"=])([a-z]:|\.{1,2})\\\w""")
_TAKES_SEVERAL_KEYS = "--api-key"  # In vLLM.


def words(setting: Setting, label: str, secrets: Secrets) -> list[str] | None:
    """None if a quote is not closed."""
    lines = without_comments(setting.text() or "").split("\n")
    found = _split("\n".join(re.sub(r"\\\s*$", " ", line) for line in lines))
    if found is None:
        return None
    hidden, flag = [], ""
    for before, word in zip(["", *found], found, strict=False):
        if flag != _TAKES_SEVERAL_KEYS or word.startswith("-"):
            flag = before if re.fullmatch(r"-[\w-]+", before) and not word.startswith("--") else ""
        if is_variable(word) and before and not flag and "\0LLMGATE_" not in word:
            setting.change("A variable is now always one word of the command, even if its value has spaces.")
        hidden.append(hide_assignment(word, label, setting.path, secrets, flag))
    return hidden


def hide_assignment(word: str, label: str, path: str, secrets: Secrets, flag: str = "") -> str:
    """The value in `NAME=value` runs to the end of the word, whatever it holds."""
    sets_variable = flag in ("-e", "--env")
    found = re.fullmatch(r"(?s)([\w-]+)=(.+)" if sets_variable else r"([\w-]+)=(\S+)", word)
    if found and (sets_variable or not flag):
        return f"{found[1]}={secrets.hide_within(found[2], label, path, found[1])}"
    hidden = secrets.hide_within(word, label, path, flag)
    return hidden if hidden != word or not found else hide_assignment(word, label, path, secrets)


def _split(text: str) -> list[str] | None:
    windows = bool(_WINDOWS_SIGN.search(text))
    part, escape = (_WINDOWS, r'\\(")') if windows else (_POSIX, r'\\([$`"\\])')
    found: list[str] = []
    at, apart = 0, True
    while at < len(text):
        if text[at].isspace():
            at, apart = at + 1, True
            continue
        if (match := part.match(text, at)) is None:
            return None
        piece = match[match.lastgroup or 0]
        found += [""] * apart
        found[-1] += re.sub(escape, r"\1", piece) if match.lastgroup == "quoted" else piece
        at, apart = match.end(), False
    return found
