# Prometheus rules for Baton, which docs/operate/monitoring.md explains.
# The two latency limits are the router's default targets.
groups:
  - name: baton
    rules:
      - alert: BatonNoWorkers
        expr: sum without (role) (baton_workers) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Router {{ $labels.instance }} has no worker for {{ $labels.model }}. Run baton doctor.

      - alert: BatonRequestsFailing
        expr: >
          sum by (namespace, model) (rate(baton_requests_total{outcome=~"failed|unavailable"}[5m]))
          / sum by (namespace, model) (rate(baton_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests for {{ $labels.model }} fail. The router's log gives each cause.

      - alert: BatonOverloaded
        expr: >
          sum by (namespace, model) (rate(baton_requests_total{outcome="overloaded"}[5m]))
          / sum by (namespace, model) (rate(baton_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} are turned away. Add workers to the role that queues.

      - alert: BatonSlowFirstToken
        expr: >
          histogram_quantile(0.95,
            sum by (namespace, model, le) (rate(baton_request_phase_seconds_bucket{phase="first_token"}[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 first token of {{ $labels.model }} takes over 2 s. See which phase grew.

      - alert: BatonSlowTokens
        expr: histogram_quantile(0.95, sum by (namespace, model, le) (rate(baton_token_gap_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p95 token gap of {{ $labels.model }} is over 100 ms. Add decode workers, or lower --max-running.

      - alert: BatonWorkersFailing
        expr: sum by (namespace, model) (increase(baton_failovers_total{cause=~"worker_lost|worker_failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.model }} keep dying or freezing. Read their logs, and check their memory limit.

      - alert: BatonWorkerUnreachable
        expr: baton_workers_unreachable > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Router {{ $labels.instance }} cannot use a registered worker. baton status gives the reason.

      - alert: BatonWorkersRefused
        expr: baton_workers_refused > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.model }} get no work, because they cannot pair with the others. baton status says why.

      - alert: BatonTransfersFailing
        expr: increase(baton_worker_transfer_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Transfers keep breaking on {{ $labels.instance }}. Run baton doctor there.

      - alert: BatonPoolFull
        expr: baton_worker_kv_usage_ratio > 0.9 and baton_worker_requests_waiting_for_capacity > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests wait for pages on {{ $labels.instance }}. Raise --kv-memory, or add workers.

      - alert: BatonStorageFailing
        expr: sum without (cause) (increase(baton_worker_storage_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The storage tier of {{ $labels.instance }} fails or is late, so its pages are computed again.

      - alert: BatonKeysRefused
        expr: baton_keys_file_refused > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The router {{ $labels.instance }} refuses its key file, and keeps the older keys. baton status says why.
