import json
import sys

import pytest

from llmgate import cli
from llmgate.config.file import read_config


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / 'my "${HOME}" mödel\x7f😀.gguf').write_bytes(b"GGUF")
    return path


def test_the_printed_file_keeps_names_and_flags_as_they_were_given(model, capsys, tmp_path):
    flags = ["-c", "512", "--chat-template-kwargs", '{"a": "\\n"}']
    assert cli.main(["launch", model.name, "--llama-server", sys.executable, "--print", "--", *flags]) == 0
    (tmp_path / "llmgate.toml").write_text(capsys.readouterr().out, encoding="utf-8")
    (server,) = read_config(tmp_path / "llmgate.toml")["plugins"][0]["servers"]
    assert server["models"] == [model.stem]
    assert server["command"][:3] + server["command"][-4:] == [sys.executable, "-m", str(model), *flags]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.gguf"], "cannot read missing.gguf: No such file"),
        ([__file__], "is not a GGUF model"),
        (["MODEL", "--llama-server", "nowhere"], "cannot find nowhere"),
        (["MODEL", "MODEL"], "give one model"),
        (["MODEL", "--", "--port", "8080"], "--port cannot go to llama-server"),
        (["MODEL", "--", "--api-key=hunter22"], "would not guard the gateway"),
    ],
)
def test_a_mistake_is_one_line(model, capsys, arguments, cause):
    arguments = [str(model) if word == "MODEL" else word for word in arguments]
    assert cli.main(["launch", "--llama-server", sys.executable, *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "hunter22" not in line


def test_check_and_explain_see_the_servers_and_start_none(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = json.dumps([sys.executable, "-c", "open('started', 'w')", "{port}"])
    servers = f'[{{ name = "gpu", models = ["smol"], command = {command} }}]'
    (tmp_path / "llmgate.toml").write_text(f'[[plugins]]\nuse = "launch"\nservers = {servers}')
    assert (cli.main(["check"]), cli.main(["explain", "--model", "smol"])) == (0, 0)
    said = " ".join(capsys.readouterr().out.split())
    assert "gpu not running models: smol" in said
    assert "likely gpu" in said
    assert not (tmp_path / "started").exists()
