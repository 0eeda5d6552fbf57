name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  sglang:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        version: ["0.5.19", "1.0.1"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes libssl-dev
      - run: scripts/sglang ${{ matrix.version }} -n auto
      - name: SGLang's Ascend classes, on the simulated NPU
        run: scripts/sglang ${{ matrix.version }} --device sim-npu -n auto
      - name: The example plug-in fails on its planted bug
        env:
          SGLANG_VERSION: ${{ matrix.version }}
        run: examples/sglang_platform/check
