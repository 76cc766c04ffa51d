# Each stage waits for the cheaper ones.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    uses: ./.github/workflows/stage.yml
    with: {stage: cpu}

  gpu-simulated:
    needs: cpu
    uses: ./.github/workflows/stage.yml
    with: {stage: sim-gpu}

  integration:
    # A fork's pull request stops here: the later stages run on the project's own machines.
    if: ${{ github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository }}
    needs: gpu-simulated
    strategy:
      fail-fast: false
      matrix:
        shard: [1/4, 2/4, 3/4, 4/4]
    uses: ./.github/workflows/stage.yml
    with:
      stage: integration
      shard: ${{ matrix.shard }}

  gpu-1:
    needs: integration
    uses: ./.github/workflows/stage.yml
    with: {stage: 1-gpu}

  gpu-2:
    needs: gpu-1
    uses: ./.github/workflows/stage.yml
    with: {stage: 2-gpu}

  gpu-4:
    needs: gpu-2
    uses: ./.github/workflows/stage.yml
    with: {stage: 4-gpu}

  gpu-8:
    needs: gpu-4
    uses: ./.github/workflows/stage.yml
    with: {stage: 8-gpu}
