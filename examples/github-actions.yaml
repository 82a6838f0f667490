# For the config repo, as .github/workflows/llmgw.yaml: checks a pull request and comments with its plan.
# It needs no SSH key. The snapshot comes from `llmgw run --publish-branch`.
# Set the repository variable LLMGW_PACKAGE to what pip should install, such as git+https://HOST/llmgw.git@COMMIT.
name: llmgw
on: pull_request
permissions:
  contents: read
  pull-requests: write
jobs:
  plan:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "$LLMGW_PACKAGE"
        env:
          LLMGW_PACKAGE: ${{ vars.LLMGW_PACKAGE }}
      - name: Plan
        run: |
          llmgw validate
          git fetch --quiet origin llmgw-snapshot
          git show FETCH_HEAD:snapshot.json > "$RUNNER_TEMP/snapshot.json"
          llmgw plan --observed "$RUNNER_TEMP/snapshot.json" --html "$RUNNER_TEMP/plan.html" --markdown > "$RUNNER_TEMP/plan.md"
          cat "$RUNNER_TEMP/plan.md" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: plan
          path: ${{ runner.temp }}/plan.html
      - name: Comment
        if: github.event.pull_request.head.repo.full_name == github.repository
        run: gh pr comment "$NUMBER" --body-file "$RUNNER_TEMP/plan.md" --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
