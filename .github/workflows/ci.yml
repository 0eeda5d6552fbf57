name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 45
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
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        version: ["0.5.14", "0.5.19", "0.5.23", "1.0.1"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes libssl-dev
      - run: scripts/sglang ${{ matrix.version }} -n auto
      - name: The tree's Python core, which ports for other devices get
        if: matrix.version == '1.0.1'
        env:
          SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND: python
        run: scripts/sglang ${{ matrix.version }} -n auto -k "cache or lifecycle"
      - name: The plug-in in a live engine
        if: matrix.version == '0.5.19' || matrix.version == '1.0.1'
        run: scripts/live ${{ matrix.version }} -k "as_a_user_starts_it or each_planted_bug"
      - name: SGLang's Ascend classes, on the simulated NPU
        run: scripts/sglang ${{ matrix.version }} --device sim-npu -n auto
      - name: The example plug-in fails on its planted bug
        env:
          SGLANG_VERSION: ${{ matrix.version }}
        run: examples/sglang_platform/check

  newest-sglang:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes libssl-dev
      - run: |
          SGLANG_VERSION=newest
          source scripts/sglang-venv.sh
          kvconform check-release --device cpu --level standard
