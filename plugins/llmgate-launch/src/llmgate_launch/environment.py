"""Keeps the gateway's secrets from its servers, and a server's from the log."""

import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

_SAFE_NAMES = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR", "XDG_*", "SSL_CERT_*", "*_PROXY"),
    *("LD_LIBRARY_PATH", "DYLD_*", "PYTHON*", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("CUDA_*", "NVIDIA_*", "NCCL_*", "HIP_*", "HSA_*", "ROCM_*", "ROCR_*", "ONEAPI_*", "VK_*", "OMP_*", "MKL_*"),
    *("GGML_*", "LLAMA_*", "VLLM_*", "SGLANG_*", "OLLAMA_*", "HF_*", "TORCH_*", "PYTORCH_*", "TRITON_*"),
    *("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "TEMP", "TMP", "USERNAME", "USERPROFILE"),
    *("APPDATA", "LOCALAPPDATA", "PROGRAMDATA", "PROGRAMFILES"),
)
# A server that got its address but not its key would be open to the network.
_ADDRESSES = ("LLAMA_ARG_HOST", "OLLAMA_HOST")
_SECRET_NAME = re.compile(r"(?i)(key|token|secret|password|credentials?)$")
_LOGIN = re.compile(r"[^/\s:@]*:[^/\s@]+(?=@)")
_MIN_SECRET_LENGTH = 6  # Hiding a shorter one would garble the output.


def inherited(also: Sequence[str] = ()) -> dict[str, str]:
    """What a model server needs of our environment, and what the operator's globs add."""
    return {name: value for name, value in os.environ.items() if _matches(name, also) or _is_safe(name.upper(), value)}


def secrets(command: Sequence[str], env: Mapping[str, str], api_key: str | None) -> list[str]:
    """What a server might print and must not be shown, longest first."""
    named = list(env.items())
    for word, following in zip(command, [*command[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        named.append((name, value) if equals else (word, following) if word.startswith("-") else ("", word))
    found = {api_key or "", *(_secret_in(name, value) for name, value in named)}
    return sorted((secret for secret in found if len(secret) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def _is_safe(name: str, value: str) -> bool:
    return _matches(name, _SAFE_NAMES) and name not in _ADDRESSES and not _secret_in(name, value)


def _secret_in(name: str, value: str) -> str:
    if _SECRET_NAME.search(name):
        return value
    return login[0] if (login := _LOGIN.search(value)) else ""


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
