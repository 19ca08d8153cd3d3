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
  - Start:
      - tutorial.md
      - from-pytorch.md
      - importing.md
      - upgrading.md
  - Write and compile:
      - gradients.md
      - compiling.md
      - python-state.md
      - loops.md
      - transforms.md
      - complex.md
      - simulation.md
  - Train:
      - training.md
      - quantization.md
      - targets.md
      - distributed.md
  - Ship:
      - deployment.md
      - libraries.md
      - command-line.md
  - Look up:
      - ops.md
      - limits.md
      - performance.md
  - Work on the compiler:
      - architecture.md
      - text-form.md
