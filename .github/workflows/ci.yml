name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # the newest torch, Triton and transformers change without us

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: Python ${{ matrix.python }}, ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include: # the oldest that we promise, and the newest
          - { python: "3.10", torch: "torch==2.10.*" }
          - { python: "3.14", torch: "torch" } # xgrammar, which tests use, has no wheel for 3.15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install a CPU build of torch, which .ci/run then keeps
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          python -m venv .venv
          .venv/bin/pip install "$TORCH" --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
