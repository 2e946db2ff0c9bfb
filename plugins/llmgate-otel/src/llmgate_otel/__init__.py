"""Traces each call with OpenTelemetry."""

from llmgate_otel.plugin import Otel

__all__ = ["Otel"]
