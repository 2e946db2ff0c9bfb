"""Prices each call, and keeps balances and budgets in SQLite or PostgreSQL."""

from llmgate_ledger.plugin import Ledger

__all__ = ["Ledger"]
