"""A LiteLLM file and those that it includes, as one."""

import re
from pathlib import Path

from llmgate_import.reading import read
from llmgate_import.result import Result
from llmgate_import.setting import Setting
from llmgate_import.variables import NAME, variable

_CONNECTION = re.compile(r".*(_key|_base|_url|_host|_port|password|api_version)|base_url|host|port|url")


def sections(path: Path, result: Result) -> Setting:
    """As in LiteLLM, an included list is appended, and any other included section replaces the earlier one."""
    merged, seen = Setting(""), {path.resolve()}

    def add(root: Setting, folder: Path) -> None:
        for setting in root.scalars():
            _find_variables(setting)
        for key, section in root.fields.items():
            earlier = merged[key]
            if isinstance(earlier.value, list) and isinstance(section.value, list):
                merged.fields[key] = Setting(key, key, value=[], entries=earlier.entries + section.entries)
            elif key != "include":
                for replaced in filter(None, earlier.entries or [earlier]):
                    replaced.lose("An included file replaces this section, as it does in LiteLLM.")
                merged.fields[key] = section
        for name in root["include"].texts():
            file = folder / name if (folder / name).exists() else path.parent / name
            if file.resolve() not in seen:
                seen.add(file.resolve())
                result.files.append(included := read(file, f"{name}:"))
                add(included, file.parent)

    add(result.files[0], path.parent)
    return merged


def _find_variables(setting: Setting) -> None:
    text = setting.written or ""
    if found := re.fullmatch(rf"os\.environ/({NAME})", text):
        setting.written = setting.value = variable(found[1])
    elif _CONNECTION.fullmatch(setting.key):
        filled = re.sub(rf"\$\{{({NAME})\}}", lambda found: variable(found[1]), text)
        if filled != text:
            setting.written = setting.value = filled
            setting.change("LiteLLM reads ${NAME} as text, unless a script fills it in. Here it is a variable.")
