# What `./dev cuda` builds against.
channels:
  - conda-forge
dependencies:
  - libtorch=2.10.*=cuda130*
  - cuda-version=13.0
  - gxx_linux-64=14
  - nccl
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - libcusparse-dev
  - libcusolver-dev
  - tbb-devel
  - libhwy
  - xxhash
  - zlib
  - cli11
  - indicators
  - utfcpp
  - gtest
  - nlohmann_json
