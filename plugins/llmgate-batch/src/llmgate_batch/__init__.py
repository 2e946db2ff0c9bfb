"""Batch work for llmgate: a Batch API on spare slots, and ordinary calls served by a provider's."""

from llmgate_batch.batches import Batches
from llmgate_batch.deferred import Deferred
from llmgate_batch.deferred.openai import OpenAIProvider
from llmgate_batch.deferred.provider import Progress, Provider, ProviderError, Result

__all__ = ["Batches", "Deferred", "OpenAIProvider", "Progress", "Provider", "ProviderError", "Result"]
