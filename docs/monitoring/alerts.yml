groups:
  - name: llmgate
    rules:
      - alert: LlmgateDown
        expr: up{job="llmgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}. The gateway is down, or it refuses the key."

      - alert: LlmgateModelUnavailable
        expr: max by (job, model) (llmgate_model_backends) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No backend for {{ $labels.model }} is live."

      - alert: LlmgateCallsFailing
        expr: >-
          sum by (job, model) (rate(llmgate_outcomes_total{outcome="failed"}[5m]))
          / sum by (job, model) (rate(llmgate_outcomes_total{outcome=~"ok|failed"}[5m]))
          > 0.05
        for: 6m  # Longer than the window, so that one failed call on a quiet pool is not enough.
        labels: {severity: critical}
        annotations:
          summary: "More than 5% of the calls for {{ $labels.model }} fail."

      - alert: LlmgateBackendDown
        expr: max by (job, backend) (llmgate_backend_state{state=~"down|silent"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} is down, or does not answer probes."

      - alert: LlmgateBackendFailing
        expr: >-
          sum by (job, backend) (rate(llmgate_retries_total{failure!~"rejected|overflow"}[5m]))
          / sum by (job, backend) (rate(llmgate_attempts_total[5m]))
          > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 20% of the attempts on {{ $labels.backend }} fail."

      - alert: LlmgateBackendSlow
        expr: >-
          histogram_quantile(0.95, sum by (job, backend, le) (rate(llmgate_backend_first_token_seconds_bucket[5m])))
          > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of the streams on {{ $labels.backend }} take over 30 seconds to begin."

      - alert: LlmgateQueueNotEmptying
        expr: sum by (job, model) (llmgate_model_queue_calls{background="false"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The queue for {{ $labels.model }} has not been empty for 15 minutes."

      - alert: LlmgateCallsTurnedAway
        expr: sum by (job, model) (rate(llmgate_waits_in_vain_total{cause=~"queue_full|queue_timeout"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls for {{ $labels.model }} find the queue full, or run out of time in it."
