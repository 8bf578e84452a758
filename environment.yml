# Everything `./dev` needs to build, test and lint detddp.
name: detddp
channels:
  - conda-forge
dependencies:
  - libtorch=2.14.*=cpu_mkl*
  - gxx_linux-64=15
  - cmake>=3.25
  - ninja
  - ccache
  - tbb-devel
  - libhwy
  - xxhash
  - zlib
  - cli11
  - indicators
  - gtest
  - utfcpp
  - nlohmann_json
  # The tests' peers: torchrun, and Python's reader of checkpoints.
  - pytorch=2.14.*=cpu_mkl*
  - safetensors
  # The benchmark's chart.
  - matplotlib-base
  # Linters, and libFuzzer.
  - clang-tools=22
  - clang-22
  - compiler-rt22
  - shellcheck
  - ruff
  - mypy
