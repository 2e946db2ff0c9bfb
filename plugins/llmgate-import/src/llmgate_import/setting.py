"""A file as a tree of settings. Each records whether it was read, so the report can list the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any

from llmgate_import.variables import is_variable

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST = 10**15


@dataclass(eq=False, repr=False)
class Setting:
    """It is false if it is absent, null or empty. A reader returns None for those, and for a value of a wrong type."""

    path: str
    key: str = ""
    written: str | None = None
    """A scalar as the file spells it, so that `3.10` and `on` can stay text."""
    value: Any = None
    """A scalar as YAML types it, or an empty list or dict for a collection."""
    fields: dict[str, "Setting"] = field(default_factory=dict)
    entries: list["Setting"] = field(default_factory=list)
    repeated: bool = False
    was_read: bool = False
    lost: str = ""
    changes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.written is not None or self.fields or self.entries)

    def __getitem__(self, key: str) -> "Setting":
        return self.fields[key] if key in self.fields else Setting(f"{self.path}.{key}", key)

    @property
    def children(self) -> list["Setting"]:
        return [*self.fields.values(), *self.entries]

    def walk(self) -> Iterator["Setting"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def scalars(self) -> list["Setting"]:
        return [setting for setting in self.walk() if setting.written is not None]

    # What became of it.

    def lose(self, reason: str) -> None:
        """Lists it, and all that is in it, as not carried, even if it was read."""
        self.lost = self.lost or reason

    def change(self, how: str) -> None:
        """Lists it as carried with another meaning."""
        if self and how not in self.changes:
            self.changes.append(how)

    def accept(self) -> None:
        """For what the result honours with no option of its own."""
        for setting in self.walk():
            setting.was_read = True

    # Readers.

    def text(self) -> str | None:
        if self.children:
            self.lose("It should be text.")
        self.was_read = True
        return self.written or None

    def texts(self) -> list[str]:
        return [text for entry in self.entries or [self] if (text := entry.text())]

    def flag(self) -> bool | None:
        if (text := self.text()) and text.lower() not in _BOOLEANS:
            self.lose("It should be true or false.")
        return _BOOLEANS.get((text or "").lower())

    def decimal(self, least: int = 0) -> Decimal | None:
        if (text := self.text()) is None:
            return None
        try:
            if least <= (number := Decimal(text)) < _LARGEST and number.adjusted() > -100:
                return number
        except InvalidOperation:
            pass
        self.lose(f"It should be a number, {least} or more.")
        return None

    def number(self, least: int = 0) -> int | float | None:
        number = self.decimal(least)
        return None if number is None else int(number) if number == int(number) else float(number)

    def seconds(self) -> int | float | str | None:
        """A time limit, or a variable that holds one."""
        if is_variable(self.written):
            return self.text()
        if (number := self.number()) == 0:
            self.lose("llmgate has no way to turn this limit off, so its default applies.")
        return number or None

    def count(self, least: int = 1) -> int | str | None:
        """A whole number, or a variable that holds one."""
        if is_variable(self.written):
            return self.text()
        if isinstance(number := self.number(least), float):
            self.lose("It should be a whole number.")
            return None
        return number

    def data(self) -> Any:
        """As JSON has it, less any null."""
        self.was_read = True
        if self.value is None:
            self.lose("TOML has no null. To remove a field from requests, use `drop` in the `params` plugin.")
        if isinstance(self.value, dict):
            return {key: value for key, child in self.fields.items() if (value := child.data()) is not None}
        if isinstance(self.value, list):
            return [value for child in self.entries if (value := child.data()) is not None]
        return self.value
