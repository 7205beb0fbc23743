# Builds a wheel on each system, and tests its kernels there.
name: wheels
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read
jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The oldest Python gets the oldest JAX, whose interface to C the later ones accept.
          python-version: "3.11"
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: pip install dist/*.whl hypothesis pytest pytest-xdist
      - run: pytest -m "" tests/test_kernels.py
      - name: Train outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          trimtab train auto Pendulum-v1 --steps 2000 --out run
          python -c "import trimtab; assert trimtab.Run('run').record['kernels']"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
