site_name: llmgate
site_description: One OpenAI-compatible gateway in front of your own model servers.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - clients.md
      - teams.md
      - operating.md
      - calls.md
      - metrics.md
      - capacity.md
      - deployment.md
      - mounting.md
      - first-plugin.md
      - cookbook.md
      - testing.md
  - How it works:
      - life-of-a-call.md
      - translation.md
      - responses.md
      - scheduling.md
      - failures.md
      - heartbeats.md
      - votes-and-fan-out.md
      - benchmarks.md
  - Distributions:
      - redis.md
      - keys.md
      - oidc.md
      - ledger.md
      - otel.md
      - batch.md
      - deferred.md
      - launch.md
      - mesh.md
      - import.md
  - Reference:
      - commands.md
      - configuration.md
      - plugins.md
      - hooks.md
      - python.md
      - http.md
      - glossary.md
  - Contributing:
      - code.md
