# For the project's own scripts.
channels:
  - conda-forge
dependencies:
  - python=3.13
