name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup default 1.95.0 && rustup component add clippy rustfmt
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/debug
          key: debug-1.95.0-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}
      - run: .ci/run
      - name: Run the shipped scenario, for the job's summary
        run: target/debug/parity run scenarios/ddp_vs_fsdp.toml --out target/ci/summary
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: target/ci

  gpu:
    # Opt in with the repository variable PARITY_GPU=true. Pull requests from forks are left out.
    if: >-
      vars.PARITY_GPU == 'true' &&
      (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, linux, "${{ vars.PARITY_GPU_LABEL || 'gpu' }}"]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: cargo build --release --locked
      - run: scripts/gpu-check.sh
