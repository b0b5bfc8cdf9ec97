site_name: Scalify
site_description: Low-precision training and inference in JAX.
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - Tutorial: tutorial.md
      - training.md
      - Migration: migration.md
  - Guides:
      - frameworks.md
      - fp8.md
      - fuse.md
      - optimizers.md
      - language-models.md
      - fine-tuning.md
      - layers.md
      - devices.md
      - long-runs.md
      - debugging.md
      - deployment.md
      - plugins.md
  - Concepts:
      - Scaled arrays and scalify: concepts.md
      - formats.md
      - accuracy.md
      - performance.md
  - Reference:
      - API: api.md
      - API for plugins: extend.md
      - operators.md
      - file-formats.md
      - glossary.md
      - Changelog: changelog.md
  - Development:
      - Contributing: contributing.md
      - architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
  - toc:
      permalink: true
      toc_depth: 3

hooks: [tools/docs_hooks.py]
watch: [packages, CHANGELOG.md, CONTRIBUTING.md]

plugins:
  - search
  - include-markdown
  - mkdocstrings:
      handlers:
        python:
          paths: [build/sources]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
