site_name: torchferry
site_dir: build/site
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

hooks: [scripts/mkdocs_hooks.py]
watch: [README.md]

nav:
  - Home: index.md
  - getting-started.md
  - Guides:
      - evaluating.md
      - saving.md
      - precision.md
      - notebooks.md
      - lightning.md
      - huggingface.md
      - machines.md
      - clusters.md
      - pickling-errors.md
      - moving-over.md
  - differences.md
  - Running on several devices:
      - choosing.md
      - parallel.md
      - launch.md
      - ranks.md
      - write-back.md
      - loaders.md
      - drop-ins.md
  - Sending objects:
      - crossing.md
      - state.md
      - objects.md
      - handles.md
      - adapters.md
  - When something fails:
      - diagnosis.md
      - problems/README.md
      - failures.md
  - Reference:
      - api.md
      - commands.md
      - security.md
      - benchmarks.md
      - platforms.md
  - Contributing:
      - architecture.md
      - development.md
not_in_nav: /problems/*.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
