site_name: dask_h5dist
docs_dir: ../docs
site_dir: ../site
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - tutorial.md
  - How-tos:
      - clusters.md
      - long-jobs.md
      - changing.md
      - files.md
      - object-stores.md
      - copy.md
      - xarray.md
      - netcdf.md
      - from-xarray.md
      - xfel.md
      - training.md
      - structured.md
      - objects.md
      - skerch.md
  - upgrading.md
  - Reference:
      - format.md
      - guarantees.md
      - performance.md
      - kernel.md
      - architecture.md
      - api.md
      - command.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - mkdocs-click
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false }
            show_root_heading: true
            show_source: false
            separate_signature: true
