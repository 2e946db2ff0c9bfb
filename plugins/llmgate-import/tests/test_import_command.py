import os
import subprocess
import tomllib

import pytest
from llmgate_import.convert import convert

from llmgate.cli import main
from tests.support import LLMGATE

FILE = "model_list:\n  - model_name: café\n    litellm_params:\n      model: ollama/m\n      novel: 1\n"


def test_the_toml_goes_to_standard_output_in_utf_8_and_passes_check(tmp_path):
    (tmp_path / "config.yaml").write_text(FILE, encoding="utf-8")
    options = {"cwd": tmp_path, "capture_output": True, "check": True}
    done = subprocess.run(
        [*LLMGATE, "import", "config.yaml"], env=os.environ | {"PYTHONIOENCODING": "ascii"}, **options
    )
    assert tomllib.loads(done.stdout.decode())["backends"][0]["models"] == {"café": "m"}
    assert b"model_list[0].litellm_params.novel" in done.stderr
    (tmp_path / "llmgate.toml").write_bytes(done.stdout)
    subprocess.run([*LLMGATE, "check"], **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "plain").write_bytes(FILE.encode())
    (tmp_path / "other").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    assert convert(tmp_path / "other") == convert(tmp_path / "plain")


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"# nothing", "it is empty"),
        (b"- hush", "not a YAML mapping"),
        (b"services: {}", "neither LiteLLM's"),
        (b"a: 1\n---\nb: 2", "several YAML documents"),
        (b"a: caf\xe9 hush", "not UTF-8"),
        (b"a:\n\tb: hush", "Indent with spaces"),
        (b"a: 1\nkey: hush: x", "line 2"),
        (b"key: *hush", "undefined alias"),
        (b"key: !hush", "YAML tag"),
        (b"a: &a [*a]", "contains itself"),
        (b"include: [gone.yaml]", "gone.yaml: cannot be read"),
    ],
)
def test_a_bad_file_gets_its_cause_and_is_not_quoted(tmp_path, capsys, content, cause):
    (tmp_path / "config.yaml").write_bytes(content)
    assert main(["import", str(tmp_path / "config.yaml")]) == 2
    out, error = capsys.readouterr()
    assert out == "" and cause in error and "hush" not in error
