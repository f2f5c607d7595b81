site_name: pcx
use_directory_urls: false  # so that the site opens from disk
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the network
nav:
  - index.md
  - How to:
      - factors.md
      - validation.md
      - tasks.md
      - inputs.md
      - explaining.md
      - audit.md
      - explore.md
      - revise.md
      - casebased.md
      - evaluation.md
      - models.md
      - scale.md
      - extending.md
  - Background:
      - method.md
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
