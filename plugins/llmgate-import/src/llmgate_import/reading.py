"""Reads a YAML file, however it was saved. No message quotes the file, which may hold keys."""

import json
import re
from pathlib import Path

import yaml

from llmgate import ConfigError
from llmgate_import.setting import Setting

_MOST_SETTINGS = 200_000  # A few anchors that refer to each other can stand for billions.
_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}


def read(path: Path, label: str = "") -> Setting:
    """`label` starts each setting's path, to tell an included file from the first."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    try:
        encoding = json.detect_encoding(raw)  # PyYAML knows UTF-16 only by its byte-order mark, and not UTF-32.
        documents = list(yaml.compose_all(raw if encoding == "utf-8" else raw.decode(encoding), yaml.SafeLoader))
        nodes = [node for node in documents if node.tag != f"{_TAG}null"]
        if len(nodes) != 1:
            raise ConfigError("it has several YAML documents. Save the one to import." if nodes else "it is empty.")
        if not isinstance(nodes[0], yaml.MappingNode):
            raise ConfigError("it is not a YAML mapping of settings.")
        return _Builder().build(nodes[0], label, "")
    except (yaml.reader.ReaderError, UnicodeDecodeError):
        raise ConfigError(f"{path}: it is not UTF-8 or UTF-16 text, or it has a control character.") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}: not valid YAML: {_describe(error)}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _describe(error: yaml.MarkedYAMLError) -> str:
    problem = re.sub(r""" (['"])(?!<).{3,}\1""", "", error.problem or "")
    where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
    began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
    return f"{where}{problem}{began}.{hint}"


class _Builder:
    """Each use of an anchor gets settings of its own, since one use may be carried and another not."""

    def __init__(self) -> None:
        self._constructor = yaml.constructor.SafeConstructor()
        self._repeated: dict[yaml.Node, set[str]] = {}
        self._count = 0

    def build(self, node: yaml.Node, path: str, key: str) -> Setting:
        self._count += 1
        line = node.start_mark.line + 1
        if self._count > _MOST_SETTINGS:
            raise ConfigError(f"it has more than {_MOST_SETTINGS:,} settings once its anchors are filled in.")
        if node.tag not in _KNOWN_TAGS:
            raise ConfigError(f"line {line} has a YAML tag. If the value is text that starts with !, put it in quotes.")
        setting = Setting(path, key)
        if isinstance(node, yaml.MappingNode):
            setting.value, setting.fields = {}, self._fields(node, path)
        elif isinstance(node, yaml.SequenceNode):
            setting.value = []
            setting.entries = [self.build(item, f"{path}[{index}]", key) for index, item in enumerate(node.value)]
        elif node.tag != f"{_TAG}null":
            setting.written = setting.value = _text(node)
            if node.tag.removeprefix(_TAG) in ("int", "float", "bool"):
                try:
                    setting.value = self._constructor.construct_object(node)
                except (ValueError, KeyError):
                    raise ConfigError(f"line {line} has a malformed value. If it is text, put it in quotes.") from None
        return setting

    def _fields(self, node: yaml.MappingNode, path: str) -> dict[str, Setting]:
        if node not in self._repeated:
            names = [_text(key) for key, _ in node.value]
            self._repeated[node] = {name for name in names if names.count(name) > 1}
            self._constructor.flatten_mapping(node)
        fields = {}
        for key, value in {_text(key): value for key, value in node.value}.items():
            part = key if re.fullmatch(r"[\w-]+", key) else json.dumps(key, ensure_ascii=False)
            fields[key] = self.build(value, f"{path}.{part}" if path and path[-1] != ":" else path + part, key)
            fields[key].repeated = key in self._repeated[node]
        return fields


def _text(node: yaml.Node) -> str:
    line = node.start_mark.line + 1
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError(f"line {line} has a key that is not text. If it is a template, fill it in first.")
    try:
        text: str = node.value.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes emoji as pairs.
    except UnicodeDecodeError:
        raise ConfigError(f"line {line} has an escape that is not a character.") from None
    if "\0" in text:
        raise ConfigError(f"line {line} has a NUL character.")
    return text
