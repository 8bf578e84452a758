# The original of the pretrained example. It has an environment of its own, since torchvision lags
# behind the PyTorch that the tests use.
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pytorch-cpu
  - timm
