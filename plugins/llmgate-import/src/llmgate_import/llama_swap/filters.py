"""Turns `filters` into rules for the `params` plugin."""

from llmgate_import.result import Result, Table, may_change, stated
from llmgate_import.setting import Setting


def rule(filters: Setting, label: str, result: Result) -> Table:
    strip, drop = filters["stripParams"] or filters["strip_params"], []
    for name in filter(None, map(str.strip, (strip.text() or "").split(","))):
        if "." in name or not may_change(name, Setting("")):
            strip.change(f"`{name}` is not removed: llmgate drops no nested field, and none that it routes by.")
        else:
            drop.append(name)
    settings = filters["setParams"]
    # llama-swap replaces a table, where an override alone would be merged with the client's.
    drop += [name for name, value in settings.fields.items() if value.fields and may_change(name, value)]
    return stated({"overrides": overrides(settings, label, result), "drop": list(dict.fromkeys(drop))})


def overrides(settings: Setting, label: str, result: Result) -> Table:
    """A name with dots is a path into the request."""
    nested: Table = {}
    allowed = {name: value for name, value in settings.fields.items() if may_change(name.partition(".")[0], value)}
    for name, value in sorted(result.request_fields(allowed, label).items()):
        *parents, last = name.split(".")
        table = nested
        for parent in parents:
            if not isinstance(table.get(parent), dict):
                table[parent] = {}
            table = table[parent]
        table[last] = value
    return nested


def covers(stronger: Table, weaker: Table) -> bool:
    """Whether nothing of `weaker` is left once `stronger` is merged over it."""
    return all(
        name in stronger
        and (not (isinstance(value, dict) and isinstance(stronger[name], dict)) or covers(stronger[name], value))
        for name, value in weaker.items()
    )
