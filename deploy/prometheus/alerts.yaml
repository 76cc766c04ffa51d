# Alert rules for Baton's workers and gateways. docs/observability.md describes them.
groups:
  - name: baton-gateway
    rules:
      - alert: BatonNoDecodeWorker
        expr: |
          sum without (role, state) (baton:workers{state!="starting", model_name!=""}) > 0
          unless sum without (role, state) (baton:workers{role="decode", state=~"up|paused"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no decode worker for {{ $labels.model_name }}. `baton status` says why."
      - alert: BatonWorkersNotUsed
        expr: sum without (role) (baton:workers{state=~"down|unused"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} that are {{ $labels.state }}: {{ $value }}. `baton status` says why."
      - alert: BatonOverloaded
        expr: rate(baton:overload_refusals_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests for {{ $labels.model_name }} to keep its targets. Add workers."
      - alert: BatonTooFewWorkers
        expr: baton:needed_workers > sum without (role, state) (baton:workers{state=~"up|starting"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The load on {{ $labels.model_name }} needs {{ $value }} workers, and it has fewer."
      - alert: BatonRolesFlapping
        # More than two changes for each worker in half an hour.
        expr: increase(baton:role_changes_total[30m]) > 2 * (sum without (role, state) (baton:workers) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model_name }} keep changing roles. Add workers, or relax the targets."
      - alert: BatonSheddingStreams
        expr: rate(baton:migrations_total{cause="memory"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model_name }} keep moving streams for lack of KV cache. Enlarge it, or add workers."

  - name: baton-servers
    rules:
      - alert: BatonServerDown
        # The second series tells Baton's targets from others, whatever their job is called.
        expr: up == 0 and on (job, instance) last_over_time(baton:steps_total[6h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."
      - alert: BatonRequestsFailing
        expr: |
          sum by (job, instance, model_name) (rate(baton:failed_requests_total[5m]))
          > 0.01 * sum by (job, instance, model_name) (rate(sglang:num_requests_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "More than 1% of the requests that {{ $labels.instance }} accepts end with an error. Read its log."
      - alert: BatonHandoffsFallingBack
        expr: rate(baton:handoff_fallbacks_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Hand-offs to {{ $labels.instance }} keep failing ({{ $labels.cause }}), so it computes the prompts."
      - alert: BatonPreempting
        expr: sum by (job, instance, model_name) (rate(sglang:num_retracted_requests_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting requests. Enlarge its KV cache, or add workers."
      - alert: BatonCacheQuarantined
        expr: sum by (job, instance, model_name) (baton:quarantined_tokens{engine_type!="gateway"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds KV cache for a read that does not end. Look for a frozen peer."
      - alert: BatonNonFiniteOutput
        expr: sum by (job, instance, model_name) (increase(baton:non_finite_requests_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The model on {{ $labels.instance }} has computed NaN or infinity. Check its weights and --dtype."
