"""One chat's answer, token by token."""

from collections.abc import AsyncGenerator
from functools import partial

from llmgate import Usage, invalid
from llmgate_mesh.node.pipeline import Pipeline
from llmgate_mesh.node.request import ChatRequest
from llmgate_mesh.node.runner import Runner
from llmgate_mesh.node.sampling import Sampler
from llmgate_mesh.node.text import Detokenizer, StopFinder
from llmgate_mesh.wire import Tensor

# A prompt with more than this for each token of the context is refused without the work of tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 128


class Generation:
    def __init__(self, request: ChatRequest, runner: Runner, pipeline: Pipeline) -> None:
        self.usage = Usage()
        self.finish_reason: str | None = None
        self._request = request
        self._runner = runner
        self._pipeline = pipeline
        self._sampler = Sampler(request)

    async def pieces(self) -> AsyncGenerator[str]:
        """The new text after each token, which may be none. There is always a first."""
        request, runner, model = self._request, self._runner, self._runner.model
        prompt = tokens = await runner.compute(self._prompt)
        room = runner.context - len(prompt)
        max_tokens = min(request.max_completion_tokens or request.max_tokens or room, room)
        decode = partial(model.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        detokenizer, stops = Detokenizer(decode), StopFinder(request.stops)
        while self.finish_reason is None:
            token = await runner.compute(partial(self._choose, await self._pipeline.feed(tokens)))
            tokens = [token]
            self.usage = Usage(len(prompt), self.usage.completion_tokens + 1)
            ended = token in model.end_tokens
            last = ended or self.usage.completion_tokens == max_tokens
            text = "" if ended else detokenizer.add(token)
            text = stops.add(text + detokenizer.rest() if last else text, last=last)
            if last or stops.stopped:
                self.finish_reason = "stop" if ended or stops.stopped else "length"
            yield text

    def _choose(self, tensor: Tensor) -> int:
        return self._sampler.choose(self._runner.model.logits(tensor))

    def _prompt(self) -> list[int]:
        tokenizer, context = self._runner.model.tokenizer, self._runner.context
        messages = [message.plain for message in self._request.messages]
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise invalid(f"The model's chat template refuses these messages: {error}") from None
        if len(text) <= context * _MAX_CHARACTERS_PER_TOKEN:
            tokens: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if not tokens:
                raise invalid("The model's chat template makes no prompt of these messages.")
            if len(tokens) < context:
                return tokens
        raise invalid(f"The prompt leaves no room in the context of {context} tokens.", code="context_length_exceeded")
