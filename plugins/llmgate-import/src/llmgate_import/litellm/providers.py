"""The providers that llmgate can reach, by LiteLLM's prefix for each."""

import re
from typing import NamedTuple

from llmgate_import.variables import variable


class Provider(NamedTuple):
    url: str | None
    """None if only the operator knows it."""
    stem: str
    """LiteLLM reads STEM_API_KEY and STEM_API_BASE."""
    kind: str | None = None
    self_hosted: bool = False


_OLLAMA = Provider("http://localhost:11434", "OLLAMA", "ollama", self_hosted=True)
_OPENAI = Provider("https://api.openai.com/v1", "OPENAI")
_COHERE = Provider("https://api.cohere.ai/compatibility/v1", "COHERE")
_CLOUDFLARE = f"https://api.cloudflare.com/client/v4/accounts/{variable('CLOUDFLARE_ACCOUNT_ID')}/ai/v1"

PROVIDERS = {
    "anthropic": Provider("https://api.anthropic.com", "ANTHROPIC", "anthropic"),
    "azure": Provider(None, "AZURE", "azure"),
    "cerebras": Provider("https://api.cerebras.ai/v1", "CEREBRAS"),
    "cloudflare": Provider(_CLOUDFLARE, "CLOUDFLARE"),
    "codestral": Provider("https://codestral.mistral.ai/v1", "CODESTRAL"),
    "cohere": _COHERE,
    "cohere_chat": _COHERE,
    "custom_openai": _OPENAI,
    "dashscope": Provider("https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE"),
    "deepinfra": Provider("https://api.deepinfra.com/v1/openai", "DEEPINFRA"),
    "deepseek": Provider("https://api.deepseek.com/beta", "DEEPSEEK"),
    "fireworks_ai": Provider("https://api.fireworks.ai/inference/v1", "FIREWORKS_AI"),
    "gemini": Provider("https://generativelanguage.googleapis.com", "GEMINI", "gemini"),
    "github": Provider("https://models.inference.ai.azure.com/.", "GITHUB"),
    "groq": Provider("https://api.groq.com/openai/v1", "GROQ"),
    "hosted_vllm": Provider(None, "HOSTED_VLLM", self_hosted=True),
    "hyperbolic": Provider("https://api.hyperbolic.ai/inference/v1", "HYPERBOLIC"),
    "jina_ai": Provider("https://api.jina.ai/v1", "JINA_AI"),
    "litellm_proxy": Provider(None, "LITELLM_PROXY", self_hosted=True),
    "llamafile": Provider("http://127.0.0.1:8080/v1", "LLAMAFILE", self_hosted=True),
    "lm_studio": Provider(None, "LM_STUDIO", self_hosted=True),
    "meta_llama": Provider("https://api.llama.com/compat/v1", "LLAMA"),
    "minimax": Provider("https://api.minimax.io/v1", "MINIMAX"),
    "mistral": Provider("https://api.mistral.ai/v1", "MISTRAL"),
    "moonshot": Provider("https://api.moonshot.ai/v1", "MOONSHOT"),
    "nebius": Provider("https://api.studio.nebius.ai/v1", "NEBIUS"),
    "novita": Provider("https://api.novita.ai/v3/openai", "NOVITA"),
    "nvidia_nim": Provider("https://integrate.api.nvidia.com/v1", "NVIDIA_NIM"),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "openai": _OPENAI,
    "openai_like": Provider(None, "OPENAI_LIKE", self_hosted=True),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER"),
    "ovhcloud": Provider("https://oai.endpoints.kepler.ai.cloud.ovh.net/v1", "OVHCLOUD"),
    "perplexity": Provider("https://api.perplexity.ai/.", "PERPLEXITYAI"),
    "sambanova": Provider("https://api.sambanova.ai/v1", "SAMBANOVA"),
    "together_ai": Provider("https://api.together.ai/v1", "TOGETHERAI"),
    "vercel_ai_gateway": Provider("https://ai-gateway.vercel.sh/v1", "VERCEL_AI_GATEWAY"),
    "volcengine": Provider("https://ark.cn-beijing.volces.com/api/v3", "VOLCENGINE"),
    "voyage": Provider("https://api.voyageai.com/v1", "VOYAGE"),
    "xai": Provider("https://api.x.ai/v1", "XAI"),
    "zai": Provider("https://api.z.ai/api/paas/v4", "ZAI"),
}
_UNPREFIXED = {
    "openai": r"(ft:)?(gpt-|chatgpt-|o\d|text-embedding-(3|ada)|dall-e|whisper-1|tts-1|omni-moderation)[^/]*",
    "anthropic": r"claude-[^/]*",
}


def split(model: str, stated: str | None) -> tuple[str | None, str]:
    """The provider's prefix, if it is one of ours, and the provider's name for the model."""
    prefix, slash, rest = model.partition("/")
    if not stated and slash:
        stated = prefix
    stated = stated or next((name for name, pattern in _UNPREFIXED.items() if re.fullmatch(pattern, model)), None)
    name = rest if slash and prefix == stated else model
    if stated == "fireworks_ai" and not name.startswith("accounts/") and name != "*":
        name = f"accounts/fireworks/models/{name}"
    return stated if stated in PROVIDERS else None, name
