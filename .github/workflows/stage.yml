# One stage. The chain calls it, and it can be started by hand to rerun a stage or one file.
name: Stage
run-name: ${{ inputs.stage }} ${{ inputs.file }}

on:
  workflow_call:
    inputs:
      stage: {type: string, required: true}
      shard: {type: string, default: 1/1}
      file: {type: string, default: ""}
  workflow_dispatch:
    inputs:
      stage:
        type: choice
        required: true
        options: [cpu, sim-gpu, integration, 1-gpu, 2-gpu, 4-gpu, 8-gpu]
      shard:
        description: The Ith of N parts, as I/N
        type: string
        default: 1/1
      file:
        description: One file, such as test/gpu/test_ranks.py; empty for all
        type: string

permissions:
  contents: read

jobs:
  test:
    name: ${{ inputs.stage }} ${{ inputs.shard }}
    runs-on: ${{ (inputs.stage == 'cpu' || inputs.stage == 'sim-gpu') && 'ubuntu-24.04' || format('baton-{0}', inputs.stage) }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Run the stage
        # Inputs reach the shell only as variables, never as its text.
        env:
          STAGE: ${{ inputs.stage }}
          SHARD: ${{ inputs.shard }}
          FILE: ${{ inputs.file }}
          BATON_TEST_IB_DEVICE: ${{ vars.BATON_TEST_IB_DEVICE }}
        run: |
          if [[ -n $FILE && ! $FILE =~ ^test/[A-Za-z0-9_/]+\.py$ ]]; then
            echo "The file must be like test/gpu/test_ranks.py." >&2
            exit 2
          fi
          .ci/run "$STAGE" "--shard=$SHARD" --junit=build/junit.xml ${FILE:+"$FILE"}
      - name: Name the report
        id: report
        if: ${{ !cancelled() }}
        env:
          NAME: junit-${{ inputs.stage }}-${{ inputs.shard }}-${{ github.run_attempt }}
        run: echo "name=${NAME//[^A-Za-z0-9]/-}" >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ steps.report.outputs.name }}
          path: build/junit.xml
