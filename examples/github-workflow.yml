# Copy to .github/workflows/, commit gate.json, and set the variables and secrets named below.
name: Gate the agent
on:
  workflow_dispatch:
    inputs:
      candidate:
        description: The agent version to gate, as NAME@VERSION
        default: returns-desk@latest
        required: true
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      KITARU_API_URL: ${{ vars.KITARU_API_URL }}
      CANDIDATE: ${{ inputs.candidate }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - name: Install
        env:
          # A git URL with a commit, as git+https://HOST/kitaru-jev.git@COMMIT, or a directory, as file:///PATH.
          SOURCE: ${{ vars.KITARU_JEV_SOURCE }}
        run: python -m pip install "kitaru-jev[cli] @ $SOURCE"
      - name: Judge the candidate's sessions
        env:
          KITARU_API_KEY: ${{ secrets.KITARU_API_KEY }}
          TYPESAFE_API_KEY: ${{ secrets.TYPESAFE_API_KEY }}
        run: kitaru-jev run gate.json --agent "$CANDIDATE" --out candidate.jsonl
      - name: Gate
        run: >-
          kitaru-jev report candidate.jsonl --params gate.json --min-pass-rate 0.5 --min-coverage 0.8
          --markdown >> "$GITHUB_STEP_SUMMARY"
