name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Slurm listens on the address of the machine's name, and its test runs only where that is loopback.
      - run: sudo sed -i -e "1i 127.0.1.1 $(hostname)" -e "/$(hostname)/d" /etc/hosts
      # Some tests make network namespaces, which takes root.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run

  core:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.10", "3.12", "3.14"]
        torch: ["2.13.0"]
        include:
          - { os: ubuntu-latest, python: "3.10", torch: "2.6.0" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "torch==${{ matrix.torch }}" ".[test-core]"
      # Many of the core tests read /proc or watch the template, which only Linux has.
      - run: python -m pytest @tests/${{ runner.os == 'Linux' && 'core' || 'portable' }}.txt
