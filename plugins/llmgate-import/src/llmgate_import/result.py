"""The configuration as it is being built."""

import re
from dataclasses import dataclass, field
from typing import Any

from llmgate_import.secrets import Secrets
from llmgate_import.setting import Setting

Table = dict[str, Any]

# The `params` plugin refuses these.
_FIXED = {"model", "stream", "stream_options", "n", "n_cmpl", "best_of", "messages", "input", "prompt", "options"}
_FIXED |= {"sampling_params", "previous_response_id", "conversation", "background", "redundancy"}
_CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "n_predict", "max_new_tokens"}
_ORDER = ("auth", "keys", "redis", "limits", "prefix", "balance", "failover", "params", "ledger", "log", "launch")
NO_KEYS = "The file has no keys, so the gateway serves only local clients. To serve others, add the `auth` plugin."


@dataclass
class Result:
    files: list[Setting]
    top: Table = field(default_factory=dict)
    backends: list[Table] = field(default_factory=list)
    plugins: dict[str, Table] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    secrets: Secrets = field(default_factory=Secrets)
    _names: set[str] = field(default_factory=set)

    def put(self, plugin: str, *keys: str, value: Any) -> None:
        """Sets a plugin's option, unless there is nothing to set."""
        if value not in (None, {}, []):
            table = self.plugins.setdefault(plugin, {})
            for key in keys[:-1]:
                table = table.setdefault(key, {})
            table[keys[-1]] = value

    def backend_name(self, wanted: str) -> str:
        """Unique, and fit for a header, a URL and a glob."""
        name = stem = re.sub(r"[^A-Za-z0-9_.:]+", "-", wanted).strip("-.")[:100] or "backend"
        number = 1
        while name in self._names:
            name = f"{stem}-{(number := number + 1)}"
        self._names.add(name)
        return name

    def request_fields(self, settings: dict[str, Setting], label: str) -> Table:
        """Those that the `params` plugin can set."""
        fields = {}
        for name, setting in settings.items():
            if not may_change(name, setting) or (value := setting.data()) is None:
                continue
            if name in _CAPS and (type(value) is not int or value < 1):
                setting.lose("A token cap must be a positive whole number.")
            else:
                fields[name] = self.secrets.hide_in_data(value, label, setting.path, name)
        return fields

    def config(self) -> Table:
        plugins = [{"use": name} | self.plugins[name] for name in sorted(self.plugins, key=_ORDER.index)]
        config: Table = self.secrets.hide_known(stated(self.top | {"backends": self.backends, "plugins": plugins}))
        return config


def may_change(name: str, setting: Setting) -> bool:
    if name.casefold() in _FIXED:
        setting.lose(f"llmgate leaves `{name}` to the client.")
    return name.casefold() not in _FIXED


def stated(table: Table) -> Table:
    return {key: value for key, value in table.items() if value not in (None, {}, [])}
