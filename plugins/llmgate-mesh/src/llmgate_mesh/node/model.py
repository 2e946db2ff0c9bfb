"""A node's part of a model. transformers supplies the layers, so the arithmetic is that of the unsplit model."""

import copy
from typing import Any

import torch
import transformers

from llmgate import ConfigError
from llmgate_mesh.node.checkpoint import Checkpoint
from llmgate_mesh.topology import span
from llmgate_mesh.wire import Tensor

_EMBEDDINGS = "model.embed_tokens.weight"


class Model:
    """The node with layer 0 also has the tokenizer, the embeddings, the last norm and the output head."""

    def __init__(self, checkpoint: Checkpoint, layers: range, dtype: str = "float32", device: str = "cpu") -> None:
        if layers[-1] >= checkpoint.depth:
            raise ConfigError(f"the model has only the layers {span(range(checkpoint.depth))}.")
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ConfigError(f"PyTorch cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
        self.layers = layers
        self.depth = checkpoint.depth
        self.width: int = checkpoint.config.hidden_size
        self.context: int = checkpoint.config.max_position_embeddings
        self.dtype = dtype
        self.is_head = layers[0] == 0
        self._checkpoint = checkpoint
        self._tensor_options = {"device": device, "dtype": getattr(torch, dtype)}
        with torch.device("meta"):  # Which allocates nothing.
            self._stack = transformers.AutoModel.from_config(_config_for_layers(checkpoint.config, layers)).eval()
        self._norm, self._stack.norm, self._stack.embed_tokens = self._stack.norm, torch.nn.Identity(), None
        self._stack.rotary_emb = type(self._stack.rotary_emb)(self._stack.config).to(device)
        if self.is_head:
            self._load_head()
        self._load_layers()

    def new_cache(self) -> Any:
        return transformers.DynamicCache(config=self._stack.config)

    def run(self, cache: Any, tensor: Tensor) -> Tensor:
        """Takes the next tokens of a session through the layers. The answer has the dtype that came."""
        with torch.inference_mode():
            output = self._stack(inputs_embeds=self._from_wire(tensor), cache=cache, use_cache=True)
            return _to_wire(output.last_hidden_state, tensor.dtype)

    def embed(self, tokens: list[int]) -> Tensor:
        return _to_wire(self._embeddings[tokens][None], self.dtype)

    def logits(self, tensor: Tensor) -> Any:
        """For the token after the last."""
        with torch.inference_mode():
            last = self._norm(self._from_wire(tensor)[:, -1:])
            return torch.nn.functional.linear(last, self._output)[0, 0].float().cpu()

    def _from_wire(self, tensor: Tensor) -> Any:
        flat = torch.frombuffer(bytearray(tensor.data), dtype=getattr(torch, tensor.dtype))
        return flat.view(tensor.shape).to(**self._tensor_options)

    def _load_head(self) -> None:
        self.tokenizer = self._checkpoint.tokenizer()
        self.end_tokens = self._checkpoint.end_tokens() | {self.tokenizer.eos_token_id}
        output = _EMBEDDINGS if self._checkpoint.config.tie_word_embeddings else "lm_head.weight"
        weights = self._read({_EMBEDDINGS, output, "model.norm.weight"})
        self._embeddings, self._output = weights[_EMBEDDINGS], weights[output]
        self._norm.load_state_dict({"weight": weights["model.norm.weight"]}, assign=True)

    def _load_layers(self) -> None:
        names = [{key: f"model.layers.{n}.{key}" for key in self._stack.layers[0].state_dict()} for n in self.layers]
        weights = self._read({name for layer in names for name in layer.values()})
        for layer, keys in zip(self._stack.layers, names, strict=True):
            layer.load_state_dict({key: weights[name] for key, name in keys.items()}, assign=True)

    def _read(self, names: set[str]) -> dict[str, Any]:
        return {name: tensor.to(**self._tensor_options, copy=True) for name, tensor in self._checkpoint.tensors(names)}


def use_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)


def _config_for_layers(config: Any, layers: range) -> Any:
    """The configuration of a model that has only these layers."""
    config = copy.deepcopy(config)
    config.num_hidden_layers = len(layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[layers.start : layers.stop]
    return config


def _to_wire(hidden: Any, dtype: str) -> Tensor:
    octets = hidden.to("cpu", getattr(torch, dtype)).contiguous().view(torch.uint8)  # NumPy has no bfloat16.
    return Tensor(tuple(hidden.shape), dtype, octets.numpy().tobytes())
