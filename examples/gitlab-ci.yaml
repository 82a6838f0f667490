# For the config repo, as .gitlab-ci.yml: checks a merge request and comments with its plan.
# It needs no SSH key. The snapshot comes from `llmgw run --publish-branch`.
# Set two CI/CD variables: LLMGW_PACKAGE to what pip should install, such as git+https://HOST/llmgw.git@COMMIT, and
# COMMENT_TOKEN (masked) to a project access token with the api scope.
plan:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  before_script:
    - pip install "$LLMGW_PACKAGE"
  script:
    - llmgw validate
    - git fetch --quiet origin llmgw-snapshot
    - git show FETCH_HEAD:snapshot.json > snapshot.json
    - llmgw plan --observed snapshot.json --html plan.html --markdown > plan.md
    - |
      printf 'PRIVATE-TOKEN: %s' "$COMMENT_TOKEN" | curl --silent --show-error --fail --header @- \
        --data-urlencode body@plan.md \
        "$CI_API_V4_URL/projects/$CI_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
  artifacts:
    paths: [plan.md, plan.html]
