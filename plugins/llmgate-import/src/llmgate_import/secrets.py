"""Finds literal secrets, and puts variables in their places."""

import itertools
import re
from typing import Any

from llmgate_import.variables import VARIABLE, has_variable, variable

_SECRET_NAME = re.compile(
    r"(?i)(keys?|token|secret|passw(or)?d|[-_]pass|[-_]pwd|[-_]pat|credentials?|authorization|[-_]auth|cookie|^-hft)$"
)
_HARMLESS_NAME = re.compile(r"(?i)((bos|eos|pad|unk|stop|per)[-_]token|cache_key|^--(no|use|enable|disable)-.*)$")
# What people give to a server that checks no key.
_PLACEHOLDER = re.compile(r"(?i)none|empty|dummy|ollama|lm-?studio|(sk-)?(not|no[-_]key)[-_](needed|required)")
_VALUE = r"""(?P<secret>(?<=')[^']+(?=')|(?<=")[^"]+(?=")|[^\s"'&;]*[^\s"'&;,])"""
_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s/:@]*:(?!\d+/)(?P<secret>\S+)@",
        r"\b(?:postgres|postgresql|rediss?)://[^\s/:@]*:(?P<secret>\S+)@",
        r"https?://(?P<secret>[^\s/:@]+)@",
        r"\b(?:Bearer|Basic) +(?P<secret>[\w.~+/=-]{8,})",
        r"[?&](?:code|sig|auth)=(?P<secret>[^\s&]+)",
        r"(?<![\w-])(?P<secret>(?:sk-|gsk_|hf_|ghp_|github_pat_|nvapi-|xai-|AIza)(?=[\w-]*[A-Z\d])[\w-]{20,})(?![\w./])",
    )
]
_NAMED = re.compile(
    r"""(?<![\w-])(?=(?P<name>--?[\w-]+(?= +[^-])|[\w-]+(?=["']?(?:=|: )|":))["']?[=: ] *["']?"""
    rf"(?:Bearer |Basic )?{_VALUE})"
)
_DISTINCT_LENGTH = 12  # A shorter secret may well be part of an unrelated word.


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


class Secrets:
    def __init__(self) -> None:
        self.origins: dict[str, str] = {}
        """For each variable that was made, the setting that has its value."""
        self._names: dict[str, str] = {}

    def hide(self, text: str, label: str, path: str, *, apart: bool = False) -> str:
        """For text that is wholly a secret. Equal secrets get one variable, unless this one must be kept `apart`."""
        if has_variable(text):
            parts = re.split(r"(\0[^\0]*\0)", text)
            plain = r"\0.*|\W*|Bearer |Basic |sk-"
            return "".join(
                part if re.fullmatch(plain, part) else self.hide(part, label, path, apart=apart) for part in parts
            )
        if not text:
            return text
        if apart or (name := self._names.get(text)) is None:
            stem = "LLMGATE_" + "_".join(re.findall(r"[A-Z0-9]+", label.upper()))
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            name = next(name for name in names if name not in self.origins)
            self.origins[name] = path
            self._names.setdefault(text, name)
        return variable(name)

    def hide_key(self, text: str, label: str, path: str) -> str:
        return text if _PLACEHOLDER.fullmatch(text) else self.hide(text, label, path)

    def hide_within(self, text: str, label: str, path: str, name: str = "") -> str:
        """For a URL, a command's word or other text that may hold secrets. `name` is its flag's or its field's."""
        if is_secret_name(name):
            return self.hide(text, f"{label} {name}", f"{path} ({name})" if name.startswith("-") else path)
        for pattern in (*_IN_TEXT, _NAMED):
            start = 0
            while found := pattern.search(_masked(text), start):
                first, last = found.span("secret")
                secret, called, start = text[first:last], found.groupdict().get("name"), found.start() + 1
                # A shell's own variable is not a secret.
                if (called is None or is_secret_name(called)) and not re.match(r"\$[A-Z{(]", secret):
                    hidden = self.hide(secret, f"{label} {called or 'secret'}", f"{path} ({called or 'its secret'})")
                    text, start = text[:first] + hidden + text[last:], first + len(hidden)
        return text

    def hide_in_data(self, data: Any, label: str, path: str, name: str = "") -> Any:
        if isinstance(data, dict):
            return {key: self.hide_in_data(value, label, f"{path}.{key}", key) for key, value in data.items()}
        if isinstance(data, list):
            return [self.hide_in_data(value, label, path, name) for value in data]
        is_text = isinstance(data, str) or (type(data) is int and is_secret_name(name))
        return self.hide_within(str(data), label, path, name) if is_text else data

    def hide_known(self, data: Any) -> Any:
        """Replaces secrets that were found in one place wherever else they are."""
        if isinstance(data, dict):
            return {key: self.hide_known(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.hide_known(value) for value in data]
        if isinstance(data, str):
            for secret in sorted(self._names, key=len, reverse=True):
                while len(secret) >= _DISTINCT_LENGTH and (at := _masked(data).find(secret)) >= 0:
                    data = data[:at] + variable(self._names[secret]) + data[at + len(secret) :]
        return data


def _masked(text: str) -> str:
    """Of the same length, but with nothing to find inside a variable."""
    return VARIABLE.sub(lambda found: "\0" * len(found[0]), text)
