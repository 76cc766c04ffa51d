# Cases for `promtool test rules`. Each alert has series that fire it, and similar ones that must not.
rule_files: [../../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'baton:workers{instance="g", model_name="lost", role="prefill", state="up"}', values: 1x9}
      - {series: 'baton:workers{instance="g", model_name="lost", role="decode", state="up"}', values: 1 1 0x7}
      - {series: 'baton:workers{instance="g", model_name="lost", role="decode", state="down"}', values: 0 0 1x7}
      - {series: 'baton:workers{instance="g", model_name="served", role="decode", state="up"}', values: 1x9}
      - {series: 'baton:workers{instance="g", model_name="served", role="decode", state="unused"}', values: 2x9}
      - {series: 'baton:workers{instance="g", model_name="served", role="decode", state="draining"}', values: 1x9}
      - {series: 'baton:workers{instance="g", model_name="trained", role="decode", state="paused"}', values: 1x9}
      - {series: 'baton:workers{instance="g", model_name="new", role="decode", state="starting"}', values: 1x9}
      - {series: 'baton:workers{instance="g", model_name="retired", role="decode", state="up"}', values: 1 0x8}
    alert_rule_test:
      - {alertname: BatonNoDecodeWorker, eval_time: 2m}
      - alertname: BatonNoDecodeWorker
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, instance: g, model_name: lost}
            exp_annotations: {summary: "g has no decode worker for lost. `baton status` says why."}
      - {alertname: BatonWorkersNotUsed, eval_time: 4m}
      - alertname: BatonWorkersNotUsed
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g, model_name: lost, state: down}
            exp_annotations: {summary: "Workers of g that are down: 1. `baton status` says why."}
          - exp_labels: {severity: warning, instance: g, model_name: served, state: unused}
            exp_annotations: {summary: "Workers of g that are unused: 2. `baton status` says why."}

  - interval: 1m
    input_series:
      - {series: 'baton:workers{instance="g", model_name="busy", role="prefill", state="up"}', values: 1x40}
      - {series: 'baton:workers{instance="g", model_name="busy", role="decode", state="up"}', values: 2x40}
      - {series: 'baton:workers{instance="g", model_name="busy", role="decode", state="down"}', values: 2x40}
      - {series: 'baton:needed_workers{instance="g", model_name="busy"}', values: 4x40}
      - {series: 'baton:overload_refusals_total{instance="g", model_name="busy"}', values: 0+5x40}
      - {series: 'baton:role_changes_total{instance="g", model_name="busy"}', values: 0+1x40}
      - {series: 'baton:migrations_total{instance="g", model_name="busy", cause="memory"}', values: 0+1x40}
      - {series: 'baton:workers{instance="g", model_name="calm", role="decode", state="up"}', values: 3x40}
      - {series: 'baton:workers{instance="g", model_name="calm", role="decode", state="starting"}', values: 1x40}
      - {series: 'baton:needed_workers{instance="g", model_name="calm"}', values: 4x40}
      - {series: 'baton:overload_refusals_total{instance="g", model_name="calm"}', values: 0x17 90x22}
      - {series: 'baton:role_changes_total{instance="g", model_name="calm"}', values: 0x9 3x30}
      - {series: 'baton:migrations_total{instance="g", model_name="calm", cause="memory"}', values: 0x17 9x22}
      - {series: 'baton:migrations_total{instance="g", model_name="calm", cause="drain"}', values: 0+9x40}
    alert_rule_test:
      - {alertname: BatonOverloaded, eval_time: 4m}
      - alertname: BatonOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g, model_name: busy}
            exp_annotations: {summary: g refuses requests for busy to keep its targets. Add workers.}
      - {alertname: BatonTooFewWorkers, eval_time: 10m}
      - alertname: BatonTooFewWorkers
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g, model_name: busy}
            exp_annotations: {summary: "The load on busy needs 4 workers, and it has fewer."}
      - {alertname: BatonRolesFlapping, eval_time: 10m}
      - alertname: BatonRolesFlapping
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g, model_name: busy}
            exp_annotations: {summary: "The workers of busy keep changing roles. Add workers, or relax the targets."}
      - {alertname: BatonSheddingStreams, eval_time: 10m}
      - alertname: BatonSheddingStreams
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g, model_name: busy, cause: memory}
            exp_annotations:
              summary: Workers of busy keep moving streams for lack of KV cache. Enlarge it, or add workers.

  - interval: 1m
    input_series:
      - {series: 'up{job="j", instance="dead"}', values: 1 1 0x30}
      - {series: 'baton:steps_total{job="j", instance="dead", model_name="m"}', values: 1 2 stale}
      - {series: 'up{job="j", instance="alive"}', values: 1x32}
      - {series: 'baton:steps_total{job="j", instance="alive", model_name="m"}', values: 0+1x32}
      - {series: 'up{job="j", instance="database"}', values: 0x32}
    alert_rule_test:
      - {alertname: BatonServerDown, eval_time: 3m}
      - alertname: BatonServerDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: dead}
            exp_annotations: {summary: Prometheus cannot scrape dead.}

  - interval: 1m
    input_series:
      - {series: 'sglang:num_requests_total{instance="ill", is_streaming="true"}', values: 0+100x30}
      - {series: 'sglang:num_requests_total{instance="ill", is_streaming="false"}', values: 0+100x30}
      - {series: 'baton:failed_requests_total{instance="ill"}', values: 0+3x30}
      - {series: 'baton:handoff_fallbacks_total{instance="ill", cause="mismatch"}', values: 0+1x30}
      - {series: 'sglang:num_retracted_requests_total{instance="ill", dp_rank="1"}', values: 0+1x30}
      - {series: 'baton:quarantined_tokens{instance="ill", engine_type="decode"}', values: 64x30}
      - {series: 'baton:non_finite_requests_total{instance="ill"}', values: 0x17 1x12}
      - {series: 'sglang:num_requests_total{instance="well", is_streaming="true"}', values: 0+100x30}
      - {series: 'sglang:num_requests_total{instance="well", is_streaming="false"}', values: 0+100x30}
      - {series: 'baton:failed_requests_total{instance="well"}', values: 0+1x30}
      - {series: 'baton:handoff_fallbacks_total{instance="well", cause="peer_lost"}', values: 0x17 50x12}
      - {series: 'sglang:num_retracted_requests_total{instance="well"}', values: 0x17 5x12}
      - {series: 'baton:quarantined_tokens{instance="well", engine_type="decode"}', values: 0x17 64x3 0x8}
      - {series: 'baton:quarantined_tokens{instance="g", engine_type="gateway"}', values: 64x30}
      - {series: 'baton:non_finite_requests_total{instance="well"}', values: 7x30}
    alert_rule_test:
      - {alertname: BatonRequestsFailing, eval_time: 5m}
      - alertname: BatonRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: ill}
            exp_annotations: {summary: More than 1% of the requests that ill accepts end with an error. Read its log.}
      - {alertname: BatonHandoffsFallingBack, eval_time: 5m}
      - alertname: BatonHandoffsFallingBack
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, cause: mismatch}
            exp_annotations: {summary: "Hand-offs to ill keep failing (mismatch), so it computes the prompts."}
      - {alertname: BatonPreempting, eval_time: 10m}
      - alertname: BatonPreempting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: "ill keeps preempting requests. Enlarge its KV cache, or add workers."}
      - {alertname: BatonCacheQuarantined, eval_time: 5m}
      - alertname: BatonCacheQuarantined
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: ill holds KV cache for a read that does not end. Look for a frozen peer.}
      - {alertname: BatonNonFiniteOutput, eval_time: 30m}
      - alertname: BatonNonFiniteOutput
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: The model on ill has computed NaN or infinity. Check its weights and --dtype.}
