name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the two LibTorch builds
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
