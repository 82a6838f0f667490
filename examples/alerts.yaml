# Prometheus alert rules for llmgw. They expect one job, named llmgw, that scrapes all controllers of one cluster.
groups:
  - name: llmgw
    rules:
      - alert: LlmgwControllerUnreachable
        expr: up{job="llmgw"} == 0 or absent(up{job="llmgw"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape an llmgw controller.

      - alert: LlmgwHealthUnknown
        expr: min(llmgw_health{level="unknown"}) == 1 or absent(llmgw_health)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller knows the fleet's health. They reach no node, are stuck, or are not running.

      - alert: LlmgwNoActiveController
        expr: sum(llmgw_active) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No controller is active, so failed replicas are not replaced.

      - alert: LlmgwSeveralActiveControllers
        expr: sum(llmgw_active) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Several controllers are active, so the network between the nodes is probably split.

      - alert: LlmgwModelDown
        expr: max by (model) (llmgw_replicas_ready) == 0 and max by (model) (llmgw_replicas_wanted) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no ready replica."

      - alert: LlmgwModelFailing
        expr: max(llmgw_conditions{code="model_failing"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A model's replicas answer every request with an error. `llmgw status` names the model.

      - alert: LlmgwModelSilent
        expr: max(llmgw_conditions{code="model_silent"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A model's replicas answer nothing. They hang, or a request is very long. `llmgw status` names the model.

      - alert: LlmgwModelUnwakeable
        expr: max(llmgw_conditions{code="model_unwakeable"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A model has scaled to zero, and no request could start it. `llmgw status` says why.

      - alert: LlmgwModelShort
        expr: (max by (model) (llmgw_replicas_ready) > 0) < max by (model) (llmgw_replicas_wanted)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has fewer ready replicas than the config asks for."

      - alert: LlmgwNodesUnreachable
        expr: min(llmgw_nodes{state="unreachable"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Unreachable nodes: {{ $value }}."

      - alert: LlmgwCommitNotApplied
        expr: max by (why) (llmgw_source_trouble) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The newest commit is not applied: {{ $labels.why }}."

      - alert: LlmgwNotHealthy
        expr: max(llmgw_health{level="healthy"}) == 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: The fleet has not been healthy for two hours. `llmgw status` says why.
