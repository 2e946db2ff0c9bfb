"""Fills in llama-swap's macros."""

import re
from collections.abc import Mapping

from llmgate_import.secrets import Secrets, is_secret_name
from llmgate_import.setting import Setting
from llmgate_import.variables import NAME, variable

_MACRO = re.compile(rf"\$\{{(?:env\.({NAME})|([A-Za-z0-9_-]+))\}}")
_LONGEST = 1_000_000  # Macros that each use the last twice double in length.


class Macros:
    def __init__(self, defined: Mapping[str, Setting], reserved: Mapping[str, str], secrets: Secrets) -> None:
        self._defined, self._reserved, self._secrets = defined, reserved, secrets

    def fill(self, section: Setting) -> None:
        for setting in section.scalars():
            assert setting.written is not None
            text = without_comments(setting.written) if setting.key in ("cmd", "cmdStop") else setting.written
            whole = self._defined.get(text[2:-1]) if _MACRO.fullmatch(text) else None
            setting.written = self.filled(text, setting)
            if whole is not None and not isinstance(whole.value, str):
                setting.value = _typed(whole)  # A macro that stands alone keeps its type.
            else:
                setting.value = setting.written if isinstance(setting.value, str) else _typed(setting)

    def filled(self, text: str, user: Setting, within: tuple[str, ...] = ()) -> str:
        def replacement(found: re.Match[str]) -> str:
            name = found[2]
            if found[1]:
                return variable(found[1])
            if name in self._reserved:
                return self._reserved[name]
            if name not in self._defined or name in within:
                user.change("It has a ${NAME} that is not a macro here, which is kept as text.")
                return found[0]
            macro = self._defined[name]
            value = self.filled(macro.text() or "", user, (*within, name))
            if is_secret_name(name) and not re.search(r"\s", value) and not value.startswith("-"):
                return self._secrets.hide(value.strip("'\""), name, macro.path)
            return value

        if len(text := _MACRO.sub(replacement, text)) > _LONGEST:
            raise RecursionError
        return text


def without_comments(command: str) -> str:
    return "\n".join(line for line in command.split("\n") if not line.lstrip().startswith("#"))


def _typed(setting: Setting) -> object:
    """llama-swap reads YAML 1.2, in which `on` and `no` are text."""
    is_word = isinstance(setting.value, bool) and (setting.written or "").lower() not in ("true", "false")
    return setting.written if is_word else setting.value
