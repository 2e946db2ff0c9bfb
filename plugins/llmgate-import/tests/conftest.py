import re
import textwrap
import tomllib

import pytest
from llmgate_import.convert import convert

from llmgate import Gateway, read_toml


class Imported:
    def __init__(self, file, monkeypatch):
        self.text, self.report = convert(file)
        self.config = tomllib.loads(self.text)
        self.backends = {backend["name"]: backend for backend in self.config.get("backends", [])}
        self.plugins = {plugin["use"]: plugin for plugin in self.config.get("plugins", [])}
        self.servers = {server["name"]: server for server in self.plugins.get("launch", {}).get("servers", [])}
        self.lost = set(re.findall(r"(?m)^ {6}(.+)", self.section("Not carried")))
        self.changed = set(re.findall(r"(?m)^ {6}(.+)", self.section("Carried with a changed meaning")))
        self.variables = re.findall(r"(?m)^  (\w+)(?::|$)", self.section("Set these variables"))
        self.file = file.with_name("llmgate.toml")
        self.file.write_text(self.text, encoding="utf-8")
        for name in self.variables:
            monkeypatch.setenv(name, "http://127.0.0.1:1" if name.endswith(("_BASE", "_BASE_URL")) else name.lower())
        Gateway.from_toml(self.file)  # Every result must be valid once the listed variables are set.
        self.filled = read_toml(self.file)

    def section(self, title):
        return self.report.partition(f"\n{title}:\n")[2].partition("\n\n")[0]


@pytest.fixture
def imported(tmp_path, monkeypatch):
    def run(text):
        (file := tmp_path / "config.yaml").write_text(textwrap.dedent(text), encoding="utf-8")
        return Imported(file, monkeypatch)

    return run
