# What `./dev build` builds against.
channels:
  - conda-forge
dependencies:
  - libtorch=2.14.*=cpu_mkl*
  - gxx_linux-64=15
  - tbb-devel
  - libhwy
  - xxhash
  - zlib
  - cli11
  - indicators
  - gtest
  - utfcpp
  - nlohmann_json
