name: check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: check-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the budget's tests run the code of 0.2.0
      - uses: mamba-org/setup-micromamba@v2 # for the interpreters, PostgreSQL and Redis
      - run: .ci/run

  # The tests that need no fork, signal or Unix socket.
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
        python: ["3.11", "3.13t", "3.14t"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    env:
      SHARDPOOL_ENGINE: native # fail, rather than fall back, if the extension does not compile
      CL: /std:c11 /experimental:c11atomics # read only by MSVC
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install . pytest pytest-timeout prometheus-client opentelemetry-sdk
      - run: python -m pytest tests/ops
