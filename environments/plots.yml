# For the benchmark's chart.
channels:
  - conda-forge
dependencies:
  - matplotlib-base
