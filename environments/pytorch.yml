# The tests' and benchmarks' peers: torchrun, DDP, and Python's reader of checkpoints.
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch=2.14.*=cpu_mkl*
  - safetensors
