name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # A few tools come from Debian 12, and one check makes a network namespace.
    container:
      image: rust:1.95-bookworm
      options: --cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt apparmor=unconfined
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the `releases` group reads the released commits
      - run: |
          apt-get update
          apt-get install -y python3-pip
          rustup component add clippy rustfmt
          git config --global --add safe.directory "$PWD"
      - run: tests/run
      - run: tests/run deep
        if: github.event_name == 'push'

  memory-safety:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container: rust:1.95-bookworm
    strategy:
      fail-fast: false
      matrix:
        command: [tools/sanitize, fuzz/run 30]
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y python3-pip
      - run: ${{ matrix.command }}

  other:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: cargo test --locked
      - run: cargo run --locked --example quickstart | grep -cE 'shows a ([0-9]); the model says \1' | grep -x 10
      - run: |
          pip install ./compile
          cargo install --locked --path cli
          curl -fLO https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx
          packrt-compile model.onnx -o minilm.so
          python tests/same_as_onnx_runtime.py model.onnx minilm.so packrt
