# Prometheus rules for stepmeter. docs/alerts.md explains them and has a runbook for each alert.
#
# A run is (cluster, namespace, user, run); any but the last may be absent. The rules hold for scrapes or OTLP pushes
# every 60 s or less. Order matters: a rule reads the rules above it, and some read their own previous value.
groups:
  - name: stepmeter
    interval: 1m
    rules:
      # ---- Settings: change the number. ----

      # A lasting drop below the baseline by more than this share is a regression. A noisy run gets more room.
      - record: setting:stepmeter_regression_tolerance:ratio
        expr: vector(0.0175)
      # How long a large drop must last. Smaller drops and slower steps take longer.
      - record: setting:stepmeter_regression_evidence:seconds
        expr: vector(270)
      # The lowest acceptable MFU of any run. 0 switches the floor off.
      - record: setting:stepmeter_mfu_floor:ratio
        expr: vector(0)
      # The share of training time that slow steps may cost.
      - record: setting:stepmeter_slow_steps:ratio
        expr: vector(0.03)
      # How long a run may go without a step: in training, and in warm-up or a pause.
      - record: setting:stepmeter_stall:seconds
        expr: vector(600)
      - record: setting:stepmeter_stall_in_pause:seconds
        expr: vector(1800)
      # The share of a step by which one rank's own work may exceed its peers'.
      - record: setting:stepmeter_straggler:ratio
        expr: vector(0.1)
      # The share of training time that a run may wait for data.
      - record: setting:stepmeter_data_wait:ratio
        expr: vector(0.1)

      # ---- Which ranks are there. A sample counts for 3 minutes: that bridges missed scrapes, and ends ----
      # ---- pushed series, which nothing marks as stale. ----

      - record: run:stepmeter_newest_start:timestamp
        expr: max by (cluster, namespace, user, run) (last_over_time(stepmeter_start_timestamp_seconds[3m]))
      # The state of each rank's newest process, without ranks that ended before the run's newest start.
      - record: rank:stepmeter_state:info
        expr: |
          last_over_time(stepmeter_state[3m]) == 1
          unless ignoring (state) (
            last_over_time(stepmeter_start_timestamp_seconds[3m])
            unless topk by (cluster, namespace, user, run, rank) (1, last_over_time(stepmeter_start_timestamp_seconds[3m]))
          )
          unless (
            last_over_time(stepmeter_state{state=~"finished|crashed"}[3m])
            and ignoring (state) (
              last_over_time(stepmeter_state_start_timestamp_seconds[3m])
              < on (cluster, namespace, user, run) group_left () max_over_time(run:stepmeter_newest_start:timestamp[15m])
            )
          )
      - record: run:stepmeter_ranks:count
        expr: count by (cluster, namespace, user, run, state) (rank:stepmeter_state:info)
      - record: run:stepmeter_live_ranks:count
        expr: sum without (state) (run:stepmeter_ranks:count{state!~"finished|crashed"})
      - record: run:stepmeter_world_size:max
        expr: |
          max by (cluster, namespace, user, run) (
            last_over_time(stepmeter_world_size[3m])
            and ignoring (state) rank:stepmeter_state:info{state!~"finished|crashed"}
          )
      # Present once a rank has finished, also after its exporter has gone, until the run starts again.
      # The value is the start that it belongs to.
      - record: run:stepmeter_finished_start:timestamp
        expr: |
          (run:stepmeter_newest_start:timestamp and on (cluster, namespace, user, run) run:stepmeter_ranks:count{state="finished"})
          or 0 * sum without (state) (run:stepmeter_ranks:count{state="finished"})
          or (
            run:stepmeter_finished_start:timestamp
            and last_over_time(run:stepmeter_live_ranks:count[35m])
            unless run:stepmeter_newest_start:timestamp > run:stepmeter_finished_start:timestamp
          )
      # Ranks do not start or finish together, so only a crash counts at either end of a run.
      - record: run:stepmeter_missing_ranks:count
        expr: |
          (
            run:stepmeter_world_size:max - run:stepmeter_live_ranks:count > 0
            and on (cluster, namespace, user, run) run:stepmeter_ranks:count{state=~"training|paused|stalled"}
            unless run:stepmeter_finished_start:timestamp
          )
          or (sum without (state) (run:stepmeter_ranks:count{state="crashed"}) and run:stepmeter_live_ranks:count)
          or 0 * run:stepmeter_live_ranks:count
      # Time since any rank completed a step, or entered or left a pause.
      - record: run:stepmeter_idle:seconds
        expr: |
          time() - max by (cluster, namespace, user, run) (
            (
              last_over_time(stepmeter_state_start_timestamp_seconds[3m])
              and ignoring (state) rank:stepmeter_state:info{state=~"warmup|training|paused"}
              unless last_over_time(stepmeter_last_step_timestamp_seconds[3m])
                > last_over_time(stepmeter_state_start_timestamp_seconds[3m])
            )
            or last_over_time(stepmeter_last_step_timestamp_seconds[3m])
          )
          and run:stepmeter_live_ranks:count
      # `up` of every target that is named stepmeter or has answered as one, for as long as it is a target.
      - record: instance:stepmeter_up:bool
        expr: |
          up and on (cluster, job, instance) (
            stepmeter_build_info or instance:stepmeter_up:bool or up{job=~".*stepmeter.*"}
          )

      # ---- The work of one minute. Each step falls into exactly one minute at any scrape interval; the minute ----
      # ---- ends 30 s ago so that samples in transit have arrived. A counter that was reset is left out. ----

      - record: run:stepmeter_steady_steps:increase1m
        expr: |
          avg by (cluster, namespace, user, run) (max by (cluster, namespace, user, run, rank) (
            last_over_time(stepmeter_steady_steps_total[3m] offset 30s)
            - last_over_time(stepmeter_steady_steps_total[3m] offset 90s) >= 0
          ))
      - record: run:stepmeter_steady_seconds:increase1m
        expr: |
          avg by (cluster, namespace, user, run) (max by (cluster, namespace, user, run, rank) (
            last_over_time(stepmeter_steady_seconds_total[3m] offset 30s)
            - last_over_time(stepmeter_steady_seconds_total[3m] offset 90s) >= 0
          ))
      - record: run:stepmeter_first_seen:timestamp
        expr: |
          (last_over_time(run:stepmeter_first_seen:timestamp[6h]) and run:stepmeter_steady_seconds:increase1m)
          or timestamp(run:stepmeter_steady_seconds:increase1m) - 60

      # ---- Each run's figures. ----

      - record: run:stepmeter_mfu:ratio
        expr: |
          sum by (cluster, namespace, user, run) (rate(stepmeter_steady_flops_total[5m]) and rate(stepmeter_steady_peak_flops_total[5m]))
          / (sum by (cluster, namespace, user, run) (rate(stepmeter_steady_peak_flops_total[5m])) > 0)
      - record: run:stepmeter_tokens_per_second:sum
        expr: |
          sum by (cluster, namespace, user, run) (
            last_over_time(stepmeter_tokens_per_second[3m])
            and ignoring (state) rank:stepmeter_state:info{state=~"training|paused|stalled"}
          )
      - record: run:stepmeter_tokens_per_second:per_device
        expr: |
          run:stepmeter_tokens_per_second:sum
          / sum by (cluster, namespace, user, run) (
            last_over_time(stepmeter_devices[3m])
            and last_over_time(stepmeter_tokens_per_second[3m])
            and ignoring (state) rank:stepmeter_state:info{state=~"training|paused|stalled"}
          )
      - record: run:stepmeter_data_wait:ratio
        expr: |
          sum by (cluster, namespace, user, run) (rate(stepmeter_data_wait_seconds_total[5m]))
          / (sum by (cluster, namespace, user, run) (rate(stepmeter_steady_seconds_total[5m])) > 0)
      # Steady seconds over Prometheus's own wall time in the last hour, so time between two pods counts as lost.
      - record: run:stepmeter_goodput:ratio
        expr: |
          clamp_max(
            sum_over_time(run:stepmeter_steady_seconds:increase1m[59m59s:1m])
            / clamp_max(time() - run:stepmeter_first_seen:timestamp, 3600),
            1
          )
      # Tokens so far over 20 for each non-embedding parameter (Hoffmann et al. 2022, as OLMo-core counts it).
      - record: run:stepmeter_chinchilla_multiple:ratio
        expr: |
          sum by (cluster, namespace, user, run) (
            last_over_time(stepmeter_progress_tokens[3m])
            and ignoring (state) rank:stepmeter_state:info{state!~"finished|crashed"}
          )
          / (20 * max by (cluster, namespace, user, run) (last_over_time(stepmeter_model_parameters{kind="non_embedding"}[3m])) > 0)

      # ---- Stragglers. Every rank has the same step time, so compare the parts that are a rank's own work. ----

      - record: rank:stepmeter_part:ratio
        expr: |
          sum by (cluster, namespace, user, run, rank, host, part) (rate(stepmeter_part_seconds_total{part!="wait"}[5m]))
          / ignoring (part) group_left () (sum by (cluster, namespace, user, run, rank, host) (rate(stepmeter_steady_seconds_total[5m])) > 0)
      - record: rank:stepmeter_straggler:ratio
        expr: |
          sum without (part) (rank:stepmeter_part:ratio)
          - on (cluster, namespace, user, run) group_left () quantile by (cluster, namespace, user, run) (0.5, sum without (part) (rank:stepmeter_part:ratio))

      # ---- Regression. ----

      - record: run:stepmeter_mfu_baseline:ratio
        expr: max by (cluster, namespace, user, run) (run:stepmeter_speed:baseline{signal="mfu"})
      - record: run:stepmeter_tokens_per_second:baseline
        expr: max by (cluster, namespace, user, run) (run:stepmeter_speed:baseline{signal="tokens"})

      # ---- Alerts. ----

      - alert: StepmeterMFURegression
        expr: run:stepmeter_mfu:ratio < run:stepmeter_mfu_baseline:ratio * (1 - scalar(setting:stepmeter_regression_tolerance:ratio))
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: 'Run {{ $labels.run }} has an MFU of {{ $value | humanizePercentage }}.'
          runbook_url: docs/alerts.md#stepmetermfuregression
      - alert: StepmeterThroughputRegression
        expr: run:stepmeter_tokens_per_second:sum < run:stepmeter_tokens_per_second:baseline * (1 - scalar(setting:stepmeter_regression_tolerance:ratio))
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: 'Run {{ $labels.run }} is at {{ $value | humanize }} tokens/s.'
          runbook_url: docs/alerts.md#stepmeterthroughputregression
      - alert: StepmeterMFUBelowFloor
        expr: run:stepmeter_mfu:ratio < scalar(setting:stepmeter_mfu_floor:ratio)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Run {{ $labels.run }} has an MFU of {{ $value | humanizePercentage }}.'
          runbook_url: docs/alerts.md#stepmetermfubelowfloor
      - alert: StepmeterSlowSteps
        expr: run:stepmeter_slow_steps:ratio > scalar(setting:stepmeter_slow_steps:ratio)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Run {{ $labels.run }} loses {{ $value | humanizePercentage }} to slow steps.'
          runbook_url: docs/alerts.md#stepmeterslowsteps
      - alert: StepmeterRanksMissing
        expr: run:stepmeter_missing_ranks:count > 0
        for: 4m
        labels:
          severity: critical
        annotations:
          summary: 'Run {{ $labels.run }} lacks {{ $value }} ranks.'
          runbook_url: docs/alerts.md#stepmeterranksmissing
      - alert: StepmeterRunDied
        expr: last_over_time(run:stepmeter_live_ranks:count[30m]) unless run:stepmeter_live_ranks:count unless run:stepmeter_finished_start:timestamp
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Run {{ $labels.run }} lost all {{ $value }} ranks.'
          runbook_url: docs/alerts.md#stepmeterrundied
      - alert: StepmeterStalled
        expr: run:stepmeter_idle:seconds > scalar(setting:stepmeter_stall_in_pause:seconds)
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: 'Run {{ $labels.run }} has made no step for {{ $value | humanizeDuration }}.'
          runbook_url: docs/alerts.md#stepmeterstalled
      - alert: StepmeterStraggler
        expr: rank:stepmeter_straggler:ratio > scalar(setting:stepmeter_straggler:ratio)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'Run {{ $labels.run }} waits for rank {{ $labels.rank }}.'
          runbook_url: docs/alerts.md#stepmeterstraggler
      - alert: StepmeterDataStarvation
        expr: run:stepmeter_data_wait:ratio > scalar(setting:stepmeter_data_wait:ratio)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Run {{ $labels.run }} waits for data {{ $value | humanizePercentage }} of the time.'
          runbook_url: docs/alerts.md#stepmeterdatastarvation
      - alert: StepmeterMFUAboveOne
        expr: run:stepmeter_mfu:ratio > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Run {{ $labels.run }} has an MFU of {{ $value | humanizePercentage }}.'
          runbook_url: docs/alerts.md#stepmetermfuaboveone
      - alert: StepmeterExporterDown
        expr: count by (cluster, namespace, job) (instance:stepmeter_up:bool == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value }} exporters of {{ $labels.job }} are down.'
          runbook_url: docs/alerts.md#stepmeterexporterdown
