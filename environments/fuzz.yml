# libFuzzer, for `./dev fuzz`.
channels:
  - conda-forge
dependencies:
  - clang-22
  - compiler-rt22
