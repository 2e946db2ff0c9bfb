"""A model's files, in a folder or on the Hub. Only safetensors are read, and only the files that a node needs."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import safetensors
import transformers
from transformers.utils import cached_file

from llmgate import ConfigError

FAMILY = ("llama", "mistral", "qwen2", "qwen3")


class Checkpoint:
    def __init__(self, source: str) -> None:
        self._source = source
        if (source.startswith(".") or Path(source).is_absolute()) and not Path(source).is_dir():
            raise ConfigError(f"there is no folder {source}.")
        with self._reading():
            self.config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if self.config.model_type not in FAMILY:
            raise ConfigError(f"{source} is a {self.config.model_type} model. A node serves {', '.join(FAMILY)}.")
        if getattr(self.config, "quantization_config", None):
            raise ConfigError(f"{source} is quantised. A node needs float16, bfloat16 or float32 weights.")
        self.depth: int = self.config.num_hidden_layers

    def tokenizer(self) -> Any:
        with self._reading():
            tokenizer = transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise ConfigError(f"{self._source} has no chat template. Use the model's instruction-tuned version.")
        return tokenizer

    def end_tokens(self) -> set[int]:
        try:
            ends = transformers.GenerationConfig.from_pretrained(self._source).eos_token_id
        except OSError:
            ends = self.config.eos_token_id
        return set(ends) if isinstance(ends, list) else {ends} - {None}

    def tensors(self, names: Collection[str]) -> Iterator[tuple[str, Any]]:
        with self._reading():
            index = self._index()
            files = {name: index.get(name, "model.safetensors") for name in names}
            paths = {file: cached_file(self._source, file) for file in set(files.values())}
            for name in names:
                # Opened for each, so that what has been read of the file does not stay mapped.
                with safetensors.safe_open(paths[files[name]], "pt") as file:
                    yield name, file.get_tensor(name)

    def _index(self) -> dict[str, str]:
        """The file of each tensor. A model in one file has no index."""
        try:
            path = Path(cached_file(self._source, "model.safetensors.index.json"))
        except OSError:
            return {}
        return dict(json.loads(path.read_bytes()).get("weight_map", {}))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            message = f"{self._source} cannot be read as a model's folder or a name on the Hub: {cause}"
            raise ConfigError(message) from None
