# The chain runs when Baton changes. This runs when it does not, to find the release of a dependency that breaks it.
name: Install

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]  # some dependencies' newest releases leave out the oldest
    env:
      PIP_NO_CACHE_DIR: "1"  # the disk is small, and torch is not
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Serve from a wheel and from a git URL
        run: .ci/run integration test/e2e/test_install.py
      - name: Resolve the extras
        if: ${{ !cancelled() }}
        run: python -m pip install --dry-run '.[bench,cuda,deepep,kubernetes,mooncake,nixl,tracing]'
