# For `promtool test rules`. Each alert waits, then fires for "bad" and not for the near miss "good".
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: BatonNoWorkers
    interval: 1m
    input_series:
      - {series: 'baton_workers{instance="bad", model="bad", role="prefill"}', values: 0x30}
      - {series: 'baton_workers{instance="bad", model="bad", role="decode"}', values: 0x30}
      - {series: 'baton_workers{instance="good", model="good", role="prefill"}', values: 0x30}
      - {series: 'baton_workers{instance="good", model="good", role="decode"}', values: 1x30}
    alert_rule_test:
      - {alertname: BatonNoWorkers, eval_time: 0m}
      - alertname: BatonNoWorkers
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, model: bad}
            exp_annotations:
              summary: Router bad has no worker for bad. Run baton doctor.

  - name: BatonRequestsFailing
    interval: 1m
    input_series:
      - {series: 'baton_requests_total{model="bad", outcome="done"}', values: 0+100x30}
      - {series: 'baton_requests_total{model="bad", outcome="failed"}', values: 0+2x30}
      - {series: 'baton_requests_total{model="good", outcome="done"}', values: 0+1000x30}
      - {series: 'baton_requests_total{model="good", outcome="failed"}', values: 0+5x30}
    alert_rule_test:
      - {alertname: BatonRequestsFailing, eval_time: 0m}
      - alertname: BatonRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations:
              summary: Over 1% of requests for bad fail. The router's log gives each cause.

  - name: BatonOverloaded
    interval: 1m
    input_series:
      - {series: 'baton_requests_total{model="bad", outcome="done"}', values: 0+100x30}
      - {series: 'baton_requests_total{model="bad", outcome="overloaded"}', values: 0+6x30}
      - {series: 'baton_requests_total{model="good", outcome="done"}', values: 0+1000x30}
      - {series: 'baton_requests_total{model="good", outcome="overloaded"}', values: 0+40x30}
    alert_rule_test:
      - {alertname: BatonOverloaded, eval_time: 0m}
      - alertname: BatonOverloaded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations:
              summary: Over 5% of requests for bad are turned away. Add workers to the role that queues.

  - name: BatonSlowFirstToken
    interval: 1m
    input_series:
      - {series: 'baton_request_phase_seconds_bucket{model="bad", phase="first_token", le="2"}', values: 0+90x30}
      - {series: 'baton_request_phase_seconds_bucket{model="bad", phase="first_token", le="4"}', values: 0+100x30}
      - {series: 'baton_request_phase_seconds_bucket{model="bad", phase="first_token", le="+Inf"}', values: 0+100x30}
      - {series: 'baton_request_phase_seconds_bucket{model="good", phase="first_token", le="2"}', values: 0+96x30}
      - {series: 'baton_request_phase_seconds_bucket{model="good", phase="first_token", le="4"}', values: 0+100x30}
      - {series: 'baton_request_phase_seconds_bucket{model="good", phase="first_token", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: BatonSlowFirstToken, eval_time: 0m}
      - alertname: BatonSlowFirstToken
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations:
              summary: The p95 first token of bad takes over 2 s. See which phase grew.

  - name: BatonSlowTokens
    interval: 1m
    input_series:
      - {series: 'baton_token_gap_seconds_bucket{model="bad", le="0.1"}', values: 0+90x30}
      - {series: 'baton_token_gap_seconds_bucket{model="bad", le="0.2"}', values: 0+100x30}
      - {series: 'baton_token_gap_seconds_bucket{model="bad", le="+Inf"}', values: 0+100x30}
      - {series: 'baton_token_gap_seconds_bucket{model="good", le="0.1"}', values: 0+96x30}
      - {series: 'baton_token_gap_seconds_bucket{model="good", le="0.2"}', values: 0+100x30}
      - {series: 'baton_token_gap_seconds_bucket{model="good", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: BatonSlowTokens, eval_time: 0m}
      - alertname: BatonSlowTokens
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations:
              summary: The p95 token gap of bad is over 100 ms. Add decode workers, or lower --max-running.

  - name: BatonWorkersFailing
    interval: 1m
    input_series:
      - {series: 'baton_failovers_total{model="bad", cause="worker_lost"}', values: 0+1x30}
      - {series: 'baton_failovers_total{model="good", cause="worker_lost"}', values: 0x26 9x3}
      - {series: 'baton_failovers_total{model="good", cause="draining"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: BatonWorkersFailing, eval_time: 0m}
      - alertname: BatonWorkersFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations:
              summary: Workers of bad keep dying or freezing. Read their logs, and check their memory limit.

  - name: BatonWorkerUnreachable
    interval: 1m
    input_series:
      - {series: 'baton_workers_unreachable{instance="bad"}', values: 1x30}
      - {series: 'baton_workers_unreachable{instance="good"}', values: 0x29 1}
    alert_rule_test:
      - {alertname: BatonWorkerUnreachable, eval_time: 0m}
      - alertname: BatonWorkerUnreachable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Router bad cannot use a registered worker. baton status gives the reason.

  - name: BatonWorkersRefused
    interval: 1m
    input_series:
      - {series: 'baton_workers_refused{model="bad"}', values: 1x40}
      - {series: 'baton_workers_refused{model="good"}', values: 0x19 1x20}
    alert_rule_test:
      - {alertname: BatonWorkersRefused, eval_time: 0m}
      - alertname: BatonWorkersRefused
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, model: bad}
            exp_annotations:
              summary: Workers of bad get no work, because they cannot pair with the others. baton status says why.

  - name: BatonTransfersFailing
    interval: 1m
    input_series:
      - {series: 'baton_worker_transfer_failures_total{instance="bad"}', values: 0+1x30}
      - {series: 'baton_worker_transfer_failures_total{instance="good"}', values: 0x26 9x3}
    alert_rule_test:
      - {alertname: BatonTransfersFailing, eval_time: 0m}
      - alertname: BatonTransfersFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Transfers keep breaking on bad. Run baton doctor there.

  - name: BatonPoolFull
    interval: 1m
    input_series:
      - {series: 'baton_worker_kv_usage_ratio{instance="bad"}', values: 0.95x30}
      - {series: 'baton_worker_requests_waiting_for_capacity{instance="bad"}', values: 3x30}
      - {series: 'baton_worker_kv_usage_ratio{instance="good"}', values: 0.95x30}
      - {series: 'baton_worker_requests_waiting_for_capacity{instance="good"}', values: 0x30}
    alert_rule_test:
      - {alertname: BatonPoolFull, eval_time: 0m}
      - alertname: BatonPoolFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Requests wait for pages on bad. Raise --kv-memory, or add workers.

  - name: BatonStorageFailing
    interval: 1m
    input_series:
      - {series: 'baton_worker_storage_failures_total{instance="bad", cause="deadline"}', values: 0+1x30}
      - {series: 'baton_worker_storage_failures_total{instance="good", cause="error"}', values: 9x30}
    alert_rule_test:
      - {alertname: BatonStorageFailing, eval_time: 0m}
      - alertname: BatonStorageFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The storage tier of bad fails or is late, so its pages are computed again.

  - name: BatonKeysRefused
    interval: 1m
    input_series:
      - {series: 'baton_keys_file_refused{instance="bad"}', values: 1x30}
      - {series: 'baton_keys_file_refused{instance="good"}', values: 0x30}
    alert_rule_test:
      - {alertname: BatonKeysRefused, eval_time: 0m}
      - alertname: BatonKeysRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The router bad refuses its key file, and keeps the older keys. baton status says why.
