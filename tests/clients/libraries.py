"""Each Python client asks the same question, plain and streamed, and returns the answers.

With `tools`, the model is offered `look_up`, and the client sends its result back.
"""

import json

from ollama import AsyncClient
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support import anthropic_client, openai_client

MODEL, KEY, CAP = "qwen3", "sk-test", 16
GREEDY = {"temperature": 0}  # On OpenAI's routes, Ollama ignores the temperature in a Modelfile.
QUESTION = "What is the capital of France?"
ASKED = {"role": "user", "content": QUESTION}
SCHEMA = {"type": "object", "properties": {"country": {"type": "string"}}, "required": ["country"]}
FUNCTION = {"name": "look_up", "parameters": SCHEMA}


def look_up(country: str) -> str:
    return {"France": "Paris"}[country]


class Capital(BaseModel):
    city: str


async def openai_chat(url, tools):
    async def plain(**fields):
        return await sdk.chat.completions.create(**fields)

    async def streamed(**fields):
        async with sdk.chat.completions.stream(**fields) as stream:
            return await stream.get_final_completion()

    async def answer(ask):
        fields = {"model": MODEL, "max_tokens": CAP, "messages": [ASKED], **GREEDY}
        fields["stop"] = "."  # The stream helper raises if the answer reaches the cap.
        fields |= {"tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]} if tools else {}
        while (message := (await ask(**fields)).choices[0].message).tool_calls:
            fields["messages"].append(message)
            for call in message.tool_calls:
                result = look_up(**json.loads(call.function.arguments))
                fields["messages"].append({"role": "tool", "tool_call_id": call.id, "content": result})
        return message.content

    async with openai_client(url, KEY) as sdk:
        return [await answer(plain), await answer(streamed)]


async def openai_responses(url, tools):
    async def streamed(**fields):
        async with sdk.responses.stream(**fields) as stream:
            last = [event async for event in stream][-1]
            # The helper has no final response for an answer that reached its cap.
            return last.response if last.type == "response.incomplete" else await stream.get_final_response()

    async def answer(ask):
        fields = {"model": MODEL, "max_output_tokens": CAP, "input": [ASKED], **GREEDY}
        fields |= {"tools": [{"type": "function", **FUNCTION}]} if tools else {}
        while True:
            response = await ask(**fields)
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            fields["input"] += response.output
            for call in calls:
                result = look_up(**json.loads(call.arguments))
                fields["input"].append({"type": "function_call_output", "call_id": call.call_id, "output": result})

    async with openai_client(url, KEY) as sdk:
        return [await answer(sdk.responses.create), await answer(streamed)]


async def anthropic_messages(url, tools):
    async def streamed(**fields):
        async with sdk.messages.stream(**fields) as stream:
            return await stream.get_final_message()

    async def answer(ask):
        fields = {"model": MODEL, "max_tokens": CAP, "messages": [ASKED]}
        fields |= {"tools": [{"name": "look_up", "input_schema": SCHEMA}]} if tools else {}
        while (message := await ask(**fields)).stop_reason == "tool_use":
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": look_up(**c.input)} for c in calls]
            fields["messages"] += [
                {"role": "assistant", "content": message.content},
                {"role": "user", "content": results},
            ]
        return "".join(block.text for block in message.content)

    async with anthropic_client(url, KEY) as sdk:
        return [await answer(sdk.messages.create), await answer(streamed)]


def ollama_client(url):
    return AsyncClient(url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)


async def ollama_package(url, tools):
    async def parts(ask, stream, **fields):
        reply = await ask(MODEL, stream=stream, options={"num_predict": CAP}, **fields)
        return [part async for part in reply] if stream else [reply]

    async def chat(stream):
        messages = [ASKED]
        while True:
            said = [p.message for p in await parts(sdk.chat, stream, messages=messages, tools=[look_up] * tools)]
            text = "".join(message.content or "" for message in said)
            if not (calls := [call for message in said for call in message.tool_calls or ()]):
                return text
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            for function in (call.function for call in calls):
                messages.append({"role": "tool", "tool_name": function.name, "content": look_up(**function.arguments)})

    async def generate(stream):
        return "".join(part.response for part in await parts(sdk.generate, stream, prompt=QUESTION))

    async with ollama_client(url) as sdk:
        return [await ask(stream) for ask in (chat, generate) for stream in (False, True)]


async def pydantic_chat(url, tools):
    async with openai_client(url, KEY) as sdk:
        model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=sdk), settings=GREEDY)
        return await _pydantic_ai(model, tools)


async def pydantic_responses(url, tools):
    async with openai_client(url, KEY) as sdk:
        model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(openai_client=sdk), settings=GREEDY)
        return await _pydantic_ai(model, tools)


async def pydantic_anthropic(url, tools):
    async with anthropic_client(url, KEY) as sdk:
        # It cannot tell from this model's name that it takes a schema.
        provider, profile = AnthropicProvider(anthropic_client=sdk), {"supports_json_schema_output": True}
        return await _pydantic_ai(AnthropicModel(MODEL, provider=provider, profile=profile), tools)


async def _pydantic_ai(model, tools):
    """With `tools`, it also asks for structured output: as a tool call, and by a schema."""
    agent = Agent(model, tools=[look_up] * tools, model_settings={"max_tokens": CAP}, retries=0)
    answers = []
    for shape in [str, Capital, NativeOutput(Capital)] if tools else [str]:
        answers.append((await agent.run(QUESTION, output_type=shape)).output)
        async with agent.run_stream(QUESTION, output_type=shape) as stream:
            answers.append(await stream.get_output())
    return [*answers[:2], *(capital.city for capital in answers[2:])]
