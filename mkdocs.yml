site_name: compiled_grad
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from elsewhere
  navigation_depth: 2
use_directory_urls: false # so that the folder can be read without a server
hooks: [scripts/manual.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - gradients.md
  - from-pytorch.md
  - importing.md
  - compiling.md
  - python-state.md
  - loops.md
  - complex.md
  - simulation.md
  - training.md
  - quantization.md
  - distributed.md
  - transforms.md
  - ops.md
  - targets.md
  - deployment.md
  - libraries.md
  - command-line.md
  - text-form.md
  - limits.md
  - performance.md
  - architecture.md
