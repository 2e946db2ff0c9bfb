"""Alembic runs this file. The connection is already in a transaction, which `upgrade`'s caller commits."""

from alembic import context

from llmgate_ledger.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
