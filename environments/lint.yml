# For `./dev lint` and `./dev format`.
channels:
  - conda-forge
dependencies:
  - python=3.13
  - clang-tools=22
  - clang-22
  - shellcheck
  - ruff
  - mypy
