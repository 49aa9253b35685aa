name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        # Opt in to the GPU with the repository variable PARITY_GPU=true.
        device: ${{ fromJSON(vars.PARITY_GPU == 'true' && '["cpu", "cuda"]' || '["cpu"]') }}
    runs-on: ${{ matrix.device == 'cpu' && 'ubuntu-latest' || vars.PARITY_GPU_LABEL || 'gpu' }}
    timeout-minutes: 90
    env:
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.device == 'cpu'
        run: rustup default 1.95.0
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target/release
          key: release-${{ matrix.device }}-${{ hashFiles('Cargo.lock', 'Cargo.toml') }}
      # A cache cannot be overwritten, so each night saves a new one and restores the latest.
      - uses: actions/cache/restore@v4
        with:
          path: nights
          key: nights-${{ matrix.device }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nights-${{ matrix.device }}-
      # The built-in scenarios only: PyTorch's bits depend on the processor that a runner has.
      - run: scripts/nightly.sh scenarios/*.toml --device "$DEVICE" --no-skip
      - if: ${{ !cancelled() && matrix.device == 'cuda' }}
        run: scripts/gpu-check.sh
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: nights
          key: nights-${{ matrix.device }}-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: nights-${{ matrix.device }}
          path: nights
