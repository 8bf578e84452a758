# What `./dev bundle` packs: all that a machine with PyTorch, a compiler and CMake lacks.
channels:
  - conda-forge
dependencies:
  - tbb-devel
  - libhwy
  - xxhash
  - zlib
  - cli11
  - indicators
  - utfcpp
  - gtest
  - nlohmann_json
