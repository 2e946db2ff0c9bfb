"""Replays public production traces through llmgate and through published routing policies."""
