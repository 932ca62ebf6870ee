# A GitHub workflow that holds a new checkpoint against the released one.
# Make the baseline once, and keep it with the data:
#   shaken audit released-model data/val --noise camera --limit 10000 --out baseline
name: release check
on: pull_request
permissions:
  contents: read
jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt # which names shaken by its git URL, as it is not on PyPI
      - run: >-
          shaken audit model data/val --baseline baseline --out check
          --fail-if 'accuracy_drop>0.02' --fail-if 'clean_accuracy_drop>0.01'
      - if: always()
        run: cat check/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: report
          path: check/report.html
