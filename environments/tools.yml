# What every build needs.
channels:
  - conda-forge
dependencies:
  - cmake>=3.25
  - ninja
  - ccache
