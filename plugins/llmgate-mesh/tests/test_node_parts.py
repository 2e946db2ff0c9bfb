"""The parts of a node, and of the command, that need no PyTorch."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llmgate_mesh.cli import command
from llmgate_mesh.node.sessions import Sessions
from llmgate_mesh.node.text import Detokenizer, StopFinder

from llmgate import GatewayError, cli

from .support import Clock


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    finder, sent, seen = StopFinder(stops), "", ""
    for number, piece in enumerate(pieces, 1):
        sent, seen = sent + finder.add(piece, last=number == len(pieces)), seen + piece
        if finder.stopped:
            break
    found = [seen.find(stop) for stop in stops if stop in seen]
    assert sent == seen[: min(found, default=None)]
    assert finder.stopped == bool(found), found


@given(st.text(max_size=20))
def test_a_character_that_spans_tokens_is_sent_whole(text):
    detokenizer = Detokenizer(lambda tokens: bytes(tokens).decode(errors="replace").removeprefix(" "))
    pieces = [detokenizer.add(byte) for byte in text.encode()]
    assert "".join(pieces) + detokenizer.rest() == text.removeprefix(" ")


def test_sessions_are_bounded_and_expire():
    def refusal(*arguments):
        with pytest.raises(GatewayError) as raised:
            sessions.extend(*arguments)
        return raised.value.code

    sessions = Sessions(object, max_sessions=2, context=10, expiry=60, clock=(clock := Clock()))
    cache = sessions.extend("a", 0, 4)
    assert sessions.extend("b", None, 1) is not cache
    assert [refusal("c", 0, 1), refusal("a", 4, 7), refusal("a", 3, 1)] == ["node_busy", "session_full", "session_lost"]
    clock.now = 59
    assert sessions.extend("a", 4, 6) is cache
    clock.now = 61
    assert (refusal("b", 1, 1), len(sessions)) == ("session_lost", 1)


def test_neither_the_gateways_side_nor_the_help_imports_pytorch():
    script = """if True:
        import contextlib, sys
        from llmgate import Gateway, cli
        Gateway([], [{"use": "mesh", "tracker": "t:1", "models": ["m"], "networks": ["10.0.0.0/8"]}])
        with contextlib.suppress(SystemExit):
            cli.main(["mesh", "node", "--help"])
        sys.exit(bool({"torch", "transformers"} & sys.modules.keys()))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--layers" in done.stdout, done.stderr


@pytest.mark.parametrize("name", ["tracker", "node", "audit"])
def test_every_flag_has_docs(name, capsys):
    command(parser := argparse.ArgumentParser())
    with pytest.raises(SystemExit):
        parser.parse_args([name, "--help"])
    page = (Path(__file__).parents[3] / "docs/mesh.md").read_text()
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert flags
    assert {flag for flag in flags if f"`{flag}`" not in page} == set()


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        ("node m", "", "set LLMGATE_MESH_KEY"),
        ("node m --tracker t:1", "LLMGATE_MESH_KEY", "set LLMGATE_MESH_TOKEN"),
        ("node m --tracker t:1 --host 0.0.0.0", "LLMGATE_MESH_KEY LLMGATE_MESH_TOKEN", "give --endpoint"),
        ("node m --networks lan", "LLMGATE_MESH_KEY", "networks: 'lan'"),
        ("node m --port 99999", "LLMGATE_MESH_KEY", "cannot listen"),
        ("node m --port 0", "LLMGATE_MESH_KEY", 'pip install . "plugins/llmgate-mesh[node]"'),
        ("tracker --config absent.toml", "", "absent.toml: cannot be read"),
        ("audit absent.jsonl", "LLMGATE_KEY", "absent.jsonl: cannot be read"),
    ],
)
def test_a_mistake_is_one_line(arguments, environment, message, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "llmgate_mesh.node.app", None)  # As if the extra were not installed.
    for name in ("LLMGATE_MESH_KEY", "LLMGATE_MESH_TOKEN", "LLMGATE_KEY"):
        monkeypatch.setenv(name, "secret" if name in environment.split() else "")
    assert cli.main(["mesh", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
