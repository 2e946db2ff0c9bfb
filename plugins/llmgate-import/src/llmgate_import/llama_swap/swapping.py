"""Works out which models take turns, and gives them swap groups.

Two models take turns if llama-swap would never have both running.
"""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from llmgate_import.setting import Setting

Pairs = set[frozenset[str]]


class _Group(NamedTuple):
    name: str
    swap: bool = True
    exclusive: bool = True
    persistent: bool = False

    def unloads(self, other: "_Group") -> bool:
        return self.swap if other is self else self.exclusive and not other.persistent


def swap_groups(root: Setting, models: list[str]) -> dict[str, list[str]]:
    router = root["routing"]["router"]
    groups, matrix = (router["settings"][key] or root[key] for key in ("groups", "matrix"))
    if (router["use"].text() or ("matrix" if matrix and not groups else "group")) == "matrix":
        together = _matrix_pairs(matrix, models)
        return _cover(models, lambda a, b: frozenset((a, b)) not in together)
    group_of = _groups(groups, models)
    return _cover(models, lambda a, b: group_of[a].unloads(group_of[b]) and group_of[b].unloads(group_of[a]))


def _groups(section: Setting, models: list[str]) -> dict[str, _Group]:
    group_of = dict.fromkeys(models, _Group(""))
    for name, setting in section.fields.items():
        swap, exclusive, persistent = (setting[key].flag() for key in ("swap", "exclusive", "persistent"))
        group = _Group(name, swap is not False, exclusive is not False, bool(persistent))
        for member in setting["members"].entries:
            if (model := member.text()) in models:
                group_of[model] = group
            else:
                member.lose("It names a model that the file lacks or that was not carried.")
    for first, second in itertools.permutations(set(group_of.values()), 2):
        if first.unloads(second) and not second.unloads(first):
            for group in (first, second):
                section[group.name].change(
                    "In llama-swap, one group unloads another here, but can then be joined by it. In llmgate they "
                    "run together. If they do not fit, give their servers a common name in `swap_groups`."
                )
    return group_of


def _matrix_pairs(matrix: Setting, models: list[str]) -> Pairs:
    """The pairs of models that some set lets run together."""
    sets, together = matrix["sets"], Pairs()
    sets.change(
        "llmgate goes by pairs: models run together if each two of them share a set. "
        "Check that no three such models are too large together."
    )
    known: dict[str, set[str]] = {}

    def members_of(name: str) -> set[str]:
        if name not in known:
            known[name] = set()  # A set that refers to itself must not recurse.
            tokens = re.findall(r"[&|()]|[^\s&|()]+", sets[name].text() or "")[::-1]
            known[name] = either(tokens, sets[name])
            if tokens:
                sets[name].lose("It is not a valid expression.")
        return known[name]

    def either(tokens: list[str], setting: Setting) -> set[str]:
        members = both(tokens, setting)
        while tokens[-1:] == ["|"]:
            tokens.pop()
            members = members | both(tokens, setting)
        return members

    def both(tokens: list[str], setting: Setting) -> set[str]:
        members = term(tokens, setting)
        while tokens[-1:] == ["&"]:
            tokens.pop()
            others = term(tokens, setting)
            together.update(map(frozenset, itertools.product(members, others)))
            members = members | others
        return members

    def term(tokens: list[str], setting: Setting) -> set[str]:
        token = tokens.pop() if tokens else ""
        if token == "(":
            members = either(tokens, setting)
            if not tokens or tokens.pop() != ")":
                setting.lose("It is not a valid expression.")
            return members
        if token.startswith("+") and sets[token[1:]]:
            return members_of(token[1:])
        if (model := matrix["vars"][token].text() or token) not in models:
            setting.change("It names a model that the file lacks or that was not carried, which is skipped.")
        return {model}

    for name in sets.fields:
        members_of(name)
    matrix["vars"].accept()
    return together


def _cover(models: list[str], take_turns: Callable[[str, str], bool]) -> dict[str, list[str]]:
    """Groups in which all members take turns, until each such pair shares a group."""
    groups: dict[str, list[str]] = {model: [] for model in models}
    numbers = itertools.count(1)
    for first, second in itertools.combinations(models, 2):
        if take_turns(first, second) and not set(groups[first]) & set(groups[second]):
            members, name = [first, second], f"swap-{next(numbers)}"
            for model in models:
                if model not in members and all(take_turns(model, member) for member in members):
                    members.append(model)
            for member in members:
                groups[member].append(name)
    return groups
