"""Holds the built-in plugins and the distributions to the API that the docs give."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest
from mypy import build, nodes, types
from mypy.find_sources import create_source_list
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions

import llmgate
import llmgate.protocol
from llmgate.backends.kinds import BUILT_IN
from llmgate.routes import MODEL_ROUTES

ROOT = Path(__file__).parent.parent
PLUGINS = [*ROOT.glob("src/llmgate/builtin/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]
PUBLIC = {"llmgate": llmgate.__all__, "llmgate.protocol": llmgate.protocol.__all__}


def sections():
    """The text under each heading of the reference, by each class that the heading names."""
    found = defaultdict(str)
    for section in re.split(r"(?m)^(?=#+ )", (ROOT / "docs/python.md").read_text()):
        for name in re.findall(r"`(\w+)`", section.partition("\n")[0]):
            found[name] += section
    return found


def names_in_code(text):
    return {name for code in re.findall(r"`([^`\n]+)`", text) for name in re.findall(r"\w+", code)}


def classes_of(kind):
    kind = types.get_proper_type(kind)
    if isinstance(kind, types.UnionType):
        return [info for member in kind.items for info in classes_of(member)]
    if isinstance(kind, types.FunctionLike) and kind.is_type_obj():
        return [kind.type_object()]
    return [kind.type] if isinstance(kind, types.Instance) else []


def members_used(paths):
    """Each member of a class of the core that these files use, as mypy sees them, with a place that uses it."""
    options = Options()
    options.incremental, options.export_types, options.preserve_asts = False, True, True
    options.follow_imports, options.cache_dir = "skip", "/dev/null"
    options.per_module_options = {name: {"follow_imports": "normal"} for name in ("msgspec.*", "starlette.*")}
    sources = create_source_list([str(path) for path in {*ROOT.glob("src/llmgate/**/*.py"), *paths}], options)
    result, used = build.build(sources, options), {}
    # Starlette's `request.app` has no type, so what is reached through it is known by its usual name.
    usual = {
        "app": "Gateway",
        "gateway": "Gateway",
        "pool": "Pool",
        "call": "Call",
        "backend": "Backend",
        "b": "Backend",
    }
    usual = {name: result.files["llmgate"].names[kind].node for name, kind in usual.items()}
    for tree in [tree for tree in result.files.values() if Path(tree.path) in paths]:
        for use in [node for node in get_subexpressions(tree) if isinstance(node, nodes.MemberExpr)]:
            untyped = usual.get(getattr(use.expr, "name", None))
            known = classes_of(result.types.get(use.expr))
            for info in known or ([untyped] if untyped and use.name in untyped.names else []):
                owner = info.get_containing_type_info(use.name)
                if owner and re.match(r"llmgate\.(?!builtin\.)", owner.fullname):
                    used[owner.name, use.name] = f"{Path(tree.path).name}:{use.line}"
    return used


@pytest.mark.timeout(300)
def test_plugins_use_only_documented_members(tmp_path):
    (careless := tmp_path / "careless.py").write_text(
        "from llmgate import Call\ndef route(call: Call) -> None:\n    print([b.target for b in call.gateway.pool])"
    )
    reference = {name: names_in_code(text) for name, text in sections().items()}
    used = members_used([*PLUGINS, careless])
    hidden = {use: place for use, place in used.items() if use[1] not in reference.get(use[0], ())}
    assert hidden == {("Backend", "target"): "careless.py:3"}


@pytest.mark.parametrize("path", PLUGINS, ids=lambda path: path.name)
def test_a_plugin_imports_only_public_names_and_touches_no_private_member(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and re.match(r"llmgate\b(?!\.builtin\.)", node.module):
            assert {alias.name for alias in node.names} <= set(PUBLIC.get(node.module, ()))
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.startswith("__"):
            assert ast.unparse(node.value) == "self"


def test_every_public_name_is_in_the_reference():
    named = names_in_code((ROOT / "docs/python.md").read_text())
    assert [name for names in PUBLIC.values() for name in names if name not in named] == []


def test_only_dialects_and_server_kinds_test_for_a_route_or_a_kind():
    """The simulated server stands for real ones, so it keeps its own knowledge of them."""
    own = ("protocol/dialects", "backends/kinds", "llmgate/testing")
    names = {*BUILT_IN, *(route.name for route in MODEL_ROUTES), *(route.path for route in MODEL_ROUTES)}
    found = [
        f"{path.name}:{node.lineno}: {ast.unparse(node)}"
        for path in {*ROOT.glob("src/llmgate/**/*.py"), *PLUGINS}
        if not any(folder in path.as_posix() for folder in own)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare)
        if re.search(r"route\.(name|path)$|\.kind$|call\.path$", ast.unparse(node.left))
        if any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]
    assert found == []


def test_the_top_of_the_package_has_at_most_sixteen_modules():
    assert len(list(ROOT.glob("src/llmgate/*.py"))) <= 16
