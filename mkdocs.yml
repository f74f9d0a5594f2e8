site_name: cljax
theme:
  name: readthedocs
  highlightjs: false
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            docstring_options:
              warnings: false
nav:
  - Home: index.md
  - Guides:
      - guides/photographs.md
      - guides/texts.md
      - guides/drifting-table.md
      - guides/paper.md
      - guides/reproduce.md
      - guides/accelerators.md
      - guides/debugging.md
  - Manual:
      - methods.md
      - command-line.md
      - data.md
      - own-data.md
      - encoders.md
      - serving.md
      - deploying.md
      - long-streams.md
      - extending.md
      - parts.md
      - reports.md
      - metrics.md
      - api.md
      - formats.md
      - architecture.md
      - CHANGELOG.md
  - Results:
      - classifier-results.md
      - results.md
      - few-shot-results.md
      - performance.md
      - further-results.md
