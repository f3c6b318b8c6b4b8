# The main job on the systems that `.ci/run` does not cover. The tests of other tools' loaders stay on Linux.
name: platforms
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -c constraints.txt . hypothesis pillow pytest
      - run: >-
          python -m pytest -q tests/backend tests/solver tests/measure tests/model/test_resident.py tests/test_stored.py
          tests/commands/test_quantize.py tests/commands/test_compare.py tests/commands/test_streaming.py
