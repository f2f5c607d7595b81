site_name: pcx
use_directory_urls: false  # so that the site opens from disk
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the network
exclude_docs: images/make.py
nav:
  - Start:
      - index.md
      - idea.md
      - tutorial.md
  - How to:
      - audit.md
      - revise.md
      - validation.md
      - factors.md
      - explaining.md
      - explore.md
      - foundation.md
      - detection.md
      - text.md
      - tasks.md
      - scale.md
      - casebased.md
      - evaluation.md
      - extending.md
  - Reference:
      - method.md
      - checks.md
      - data.md
      - inputs.md
      - models.md
      - files.md
      - benchmarks.md
      - reference.md
      - architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [fenced_code, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
