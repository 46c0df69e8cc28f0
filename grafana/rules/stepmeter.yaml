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
        expr: vector(0.018)
      # How long a large drop must last. Smaller drops and slower steps take longer.
      - record: setting:stepmeter_regression_evidence:seconds
        expr: vector(245)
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
      # The share of a step by which one part of a rank's work may exceed its peers'.
      - record: setting:stepmeter_straggler:ratio
        expr: vector(0.04)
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
            unless topk by (cluster, namespace, user, run, rank) (
              1, last_over_time(stepmeter_start_timestamp_seconds[3m])
            )
          )
          unless (
            last_over_time(stepmeter_state{state=~"finished|crashed"}[3m])
            and ignoring (state) (
              last_over_time(stepmeter_state_start_timestamp_seconds[3m])
              < on (cluster, namespace, user, run) group_left ()
                max_over_time(run:stepmeter_newest_start:timestamp[15m])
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
            or stepmeter_world_size unless on (cluster, namespace, user, run) run:stepmeter_ranks:count
          )
      - record: run:stepmeter_devices:sum
        expr: |
          sum by (cluster, namespace, user, run) (
            last_over_time(stepmeter_devices[3m])
            and ignoring (state) rank:stepmeter_state:info{state!~"finished|crashed"}
          )
      # Present once a rank has finished, also after its exporter has gone, until the run starts again.
      # The value is the start that it belongs to.
      - record: run:stepmeter_finished_start:timestamp
        expr: |
          (
            run:stepmeter_newest_start:timestamp
            and on (cluster, namespace, user, run) run:stepmeter_ranks:count{state="finished"}
          )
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
            last_over_time(stepmeter_last_step_timestamp_seconds[3m])
            or rank:stepmeter_state:info{state=~"warmup|training|paused"}
              * ignoring (state) group_left () last_over_time(stepmeter_state_start_timestamp_seconds[3m])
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
          sum by (cluster, namespace, user, run) (
            rate(stepmeter_steady_flops_total[5m]) and rate(stepmeter_steady_peak_flops_total[5m])
          )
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
          / max by (cluster, namespace, user, run) (
            20 * last_over_time(stepmeter_model_parameters{kind="non_embedding"}[3m]) > 0
          )
          and run:stepmeter_live_ranks:count >= run:stepmeter_world_size:max

      # ---- Stragglers. Every rank has the same step time, so compare the parts that are a rank's own work. ----

      # Shares of the step. `other` is the time outside every timed part.
      - record: rank:stepmeter_part:ratio
        expr: |
          sum by (cluster, namespace, user, run, rank, host, part) (
            rate(stepmeter_part_seconds_total{part!="data"}[10m])
            or label_replace(rate(stepmeter_data_wait_seconds_total[10m]), "part", "data", "", "")
          )
          / ignoring (part) group_left ()
            (sum by (cluster, namespace, user, run, rank, host) (rate(stepmeter_steady_seconds_total[10m])) > 0)
      - record: rank:stepmeter_part:ratio
        expr: 1 - sum without (part) (rank:stepmeter_part:ratio{part!="other"})
        labels:
          part: other
      # A typical rank, a little to the fast side of the median, so that one slow host of two stands out.
      - record: run:stepmeter_part:typical
        expr: |
          quantile without (rank, host) (0.4, rank:stepmeter_part:ratio{part!="wait"})
          or quantile without (rank, host) (0.6, rank:stepmeter_part:ratio{part="wait"})
      # Of two ranks, that lies 0.6 of their gap from the slower.
      - record: run:stepmeter_part_gap:factor
        expr: 1 / (1 - 0.4 * (run:stepmeter_live_ranks:count == bool 2))
      # How much less a rank waits for the others, or how much more for data, which sharded peers wait out in `forward`.
      - record: rank:stepmeter_straggler:ratio
        expr: |
          max without (part) (
            run:stepmeter_part:typical - ignoring (rank, host) group_right () rank:stepmeter_part:ratio{part="wait"}
            or rank:stepmeter_part:ratio{part="data"} - ignoring (rank, host) group_left () run:stepmeter_part:typical
          )
          * ignoring (rank, host) group_left () run:stepmeter_part_gap:factor
      # The least excess that counts: the setting, and 12% of the part. One rank usually does the logging, in `other`.
      - record: run:stepmeter_part_excess:limit
        expr: |
          2.5 * scalar(setting:stepmeter_straggler:ratio) + 0 * run:stepmeter_part:typical{part="other"}
          or clamp_min(0.12 * run:stepmeter_part:typical{part!="wait"}, scalar(setting:stepmeter_straggler:ratio))
      # A long part may be a victim's, so half of its excess must show in the figure above.
      - record: rank:stepmeter_slow_part:ratio
        expr: |
          label_replace(
            (
              (
                rank:stepmeter_part:ratio{part!="wait"} > ignoring (rank, host) group_left () (
                  run:stepmeter_part:typical
                  + run:stepmeter_part_excess:limit / ignoring (part) group_left () run:stepmeter_part_gap:factor
                )
              )
              - ignoring (rank, host) group_left () run:stepmeter_part:typical
            )
            * ignoring (rank, host, part) group_left () run:stepmeter_part_gap:factor
            <= ignoring (part) group_left () 2 * rank:stepmeter_straggler:ratio,
            "cause", "$1", "part", "(.*)"
          )
      # The worst of each run. Once named, a rank stays so while it straggles.
      - record: run:stepmeter_straggler:ratio
        expr: |
          sum without (part) (
            rank:stepmeter_slow_part:ratio and ignoring (part) run:stepmeter_straggler:ratio
            or on (cluster, namespace, user, run)
              topk by (cluster, namespace, user, run) (1, rank:stepmeter_slow_part:ratio)
          )

      # ---- Regression. A run's `speed` is its MFU in one minute or, where that is unknown, a rank's tokens/s. ----
      # ---- It carries the labels of the run's configuration, so each configuration has its own baseline. ----

      # What most ranks say. It is held between two starts, and warm-up may not know its precision yet.
      - record: run:stepmeter_convention:count
        expr: |
          topk by (cluster, namespace, user, run) (
            1,
            count by (cluster, namespace, user, run, precision, attention, baseline) (
              topk by (cluster, namespace, user, run, rank) (
                1,
                timestamp(stepmeter_info)
                unless on (cluster, namespace, user, run, rank, instance)
                  stepmeter_state{state=~"warmup|finished|crashed"} == 1
              )
            )
          )
          or on (cluster, namespace, user, run) (
            run:stepmeter_convention:count and on (cluster, namespace, user, run) run:stepmeter_steady_steps:increase1m
          )
          or on (cluster, namespace, user, run) 0 * run:stepmeter_steady_steps:increase1m
      - record: run:stepmeter_world_size:info
        expr: |
          count_values by (cluster, namespace, user, run) ("world_size", run:stepmeter_world_size:max)
          or on (cluster, namespace, user, run) (
            run:stepmeter_world_size:info and on (cluster, namespace, user, run) run:stepmeter_steady_steps:increase1m
          )
          or on (cluster, namespace, user, run) 0 * run:stepmeter_steady_steps:increase1m + 1
      # A default run name comes back with the next experiment, and another model is no regression.
      - record: run:stepmeter_model:info
        expr: |
          count_values by (cluster, namespace, user, run) (
            "parameters", max by (cluster, namespace, user, run) (stepmeter_model_parameters{kind="total"})
          )
          or on (cluster, namespace, user, run) (
            run:stepmeter_model:info and on (cluster, namespace, user, run) run:stepmeter_steady_steps:increase1m
          )
          or on (cluster, namespace, user, run) 0 * run:stepmeter_steady_steps:increase1m + 1
      # Ranks that the run has had and now lacks. The rest need not be as fast as the whole was.
      - record: run:stepmeter_lost_ranks:count
        expr: |
          run:stepmeter_missing_ranks:count > 0
          and run:stepmeter_live_ranks:count < max_over_time(run:stepmeter_live_ranks:count[6h])
      - record: run:stepmeter_speed:rate1m
        expr: |
          (
            label_replace(
              sum by (cluster, namespace, user, run) (
                last_over_time(stepmeter_steady_flops_total[3m] offset 30s)
                - last_over_time(stepmeter_steady_flops_total[3m] offset 90s)
                and last_over_time(stepmeter_steady_peak_flops_total[3m] offset 30s)
                > last_over_time(stepmeter_steady_peak_flops_total[3m] offset 90s)
              )
              / sum by (cluster, namespace, user, run) (
                last_over_time(stepmeter_steady_peak_flops_total[3m] offset 30s)
                - last_over_time(stepmeter_steady_peak_flops_total[3m] offset 90s) > 0
              ),
              "signal", "mfu", "", ""
            )
            or on (cluster, namespace, user, run) label_replace(
              sum by (cluster, namespace, user, run) (
                last_over_time(stepmeter_steady_tokens_total[3m] offset 30s)
                - last_over_time(stepmeter_steady_tokens_total[3m] offset 90s) > 0
              )
              / sum by (cluster, namespace, user, run) (
                last_over_time(stepmeter_steady_seconds_total[3m] offset 30s)
                - last_over_time(stepmeter_steady_seconds_total[3m] offset 90s) > 0
              )
              unless run:stepmeter_mfu:ratio,
              "signal", "tokens", "", ""
            )
          ) > 0
          unless on (cluster, namespace, user, run) last_over_time(run:stepmeter_lost_ranks:count[3m])
      - record: run:stepmeter_configured_speed:rate1m
        expr: |
          run:stepmeter_speed:rate1m
          * on (cluster, namespace, user, run) group_left (world_size) run:stepmeter_world_size:info
          * on (cluster, namespace, user, run) group_left (parameters) run:stepmeter_model:info
          + on (cluster, namespace, user, run) group_left (precision, attention, baseline)
            0 * run:stepmeter_convention:count
      # When the run's current configuration last made a step. It bridges 25 minutes between two starts, and ends
      # when the run finishes. Everything below lasts as long as this does.
      - record: run:stepmeter_watched:timestamp
        expr: |
          (
            timestamp(run:stepmeter_configured_speed:rate1m)
            or on (cluster, namespace, user, run) (
              run:stepmeter_watched:timestamp
              and on (cluster, namespace, user, run) (
                last_over_time(run:stepmeter_speed:rate1m[25m]) or last_over_time(run:stepmeter_live_ranks:count[25m])
              )
            )
          )
          unless on (cluster, namespace, user, run) run:stepmeter_finished_start:timestamp
      - record: run:stepmeter_speed:baseline
        expr: last_over_time(run:stepmeter_usual_speed:max7d[15m]) and run:stepmeter_watched:timestamp
      # For the summary alone: the lower of two medians shows a sudden drop and a small one.
      - record: run:stepmeter_speed:recent
        expr: |
          (
            quantile_over_time(0.5, run:stepmeter_configured_speed:rate1m[5m])
            < quantile_over_time(0.5, run:stepmeter_configured_speed:rate1m[30m])
            or quantile_over_time(0.5, run:stepmeter_configured_speed:rate1m[30m])
            or run:stepmeter_speed:recent
          )
          and run:stepmeter_watched:timestamp
      # A minute counts for less if it holds one step or part of one, and for nothing if it holds none.
      - record: run:stepmeter_minute_weight:ratio
        expr: clamp_max(run:stepmeter_steady_steps:increase1m / 1.4, 1)
      # The setting covers a spread of 2.5% from minute to minute, or 3% where every minute counts for less.
      - record: run:stepmeter_regression_tolerance:ratio
        expr: |
          clamp_min(
            1.5 * last_over_time(run:stepmeter_speed_spread:ratio[15m])
            * on (cluster, namespace, user, run) group_left ()
              sqrt(max_over_time(run:stepmeter_minute_weight:ratio[30m]))
            - 0.02,
            scalar(setting:stepmeter_regression_tolerance:ratio)
          )
      # This minute's drop in tolerances. The cap keeps one very slow step from counting for more than a minute.
      - record: run:stepmeter_drop:tolerances
        expr: |
          clamp(
            (1 - run:stepmeter_configured_speed:rate1m / run:stepmeter_speed:baseline)
            / run:stepmeter_regression_tolerance:ratio,
            -2.5, 2.5
          )
      # A cumulative sum (CUSUM) from 0 to 1. A drop above one tolerance adds to it and anything less takes from it;
      # in a regression that level is 0.6.
      - record: run:stepmeter_regression:score
        expr: |
          clamp(
            run:stepmeter_regression:score
            + (run:stepmeter_drop:tolerances - 0.6 * run:stepmeter_regressed:info or run:stepmeter_drop:tolerances - 1)
              * clamp_max(time() - timestamp(run:stepmeter_regression:score), 60)
              / (1.5 * scalar(setting:stepmeter_regression_evidence:seconds))
              * on (cluster, namespace, user, run) group_left () run:stepmeter_minute_weight:ratio,
            0, 1
          )
          or (run:stepmeter_regression:score and run:stepmeter_watched:timestamp)
          or 0 * run:stepmeter_speed:baseline
      # Present from when the score is full until it is empty.
      - record: run:stepmeter_regressed:info
        expr: |
          run:stepmeter_regression:score == 1
          or (run:stepmeter_regressed:info and run:stepmeter_regression:score > 0)
      # What the baseline is learnt from.
      - record: run:stepmeter_healthy_speed:rate1m
        expr: run:stepmeter_configured_speed:rate1m unless run:stepmeter_regressed:info
      - record: run:stepmeter_mfu_baseline:ratio
        expr: max by (cluster, namespace, user, run) (run:stepmeter_speed:baseline{signal="mfu"})
      - record: run:stepmeter_tokens_per_second:baseline
        expr: |
          max by (cluster, namespace, user, run) (run:stepmeter_speed:baseline{signal="tokens"})
          * run:stepmeter_world_size:max

      # ---- Slow steps: minutes far below the baseline in a run that has not regressed. ----

      - record: run:stepmeter_slow_seconds:increase1m
        expr: |
          run:stepmeter_steady_seconds:increase1m * max by (cluster, namespace, user, run) (
            1 - run:stepmeter_healthy_speed:rate1m / run:stepmeter_speed:baseline
            > 5 * run:stepmeter_regression_tolerance:ratio
          )
      # Slow minutes in a row are one spell.
      - record: run:stepmeter_slow_spells:info
        expr: 0 * run:stepmeter_slow_seconds:increase1m + 1 unless run:stepmeter_slow_seconds:increase1m offset 1m
      - record: run:stepmeter_slow_spells:count3h
        expr: |
          (count_over_time(run:stepmeter_slow_spells:info[3h:1m]) or 0 * run:stepmeter_steady_seconds:increase1m)
          and count_over_time(run:stepmeter_steady_seconds:increase1m[3h:5m]) >= 34
      - record: run:stepmeter_slow_steps_alert:bool
        expr: |
          count by (cluster, namespace, user, run) (ALERTS{alertname="StepmeterSlowSteps", alertstate="firing"})
          or 0 * run:stepmeter_steady_steps:increase1m

      # ---- Alerts. Those of one incident stand back for each other, so it makes one page. ----

      - alert: StepmeterRanksMissing
        expr: run:stepmeter_missing_ranks:count > 0
        for: 4m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $run := printf "cluster=%q,namespace=%q,user=%q,run=%q"
            $labels.cluster $labels.namespace $labels.user $labels.run -}}
            Run {{ $labels.run | printf "%q" }} has lost {{ $value }}
            {{- with printf "run:stepmeter_world_size:max{%s}" $run | query }} of {{ . | first | value }}{{ end }}
            ranks while the rest still run
            {{- with printf "count by (host) (last_over_time(rank:stepmeter_state:info{%[1]s}[30m]) unless on (rank)
            rank:stepmeter_state:info{%[1]s,state!='crashed'})" $run | query | sortByLabel "host" -}}
            ; last seen on {{ . | first | label "host" | printf "%q" }}
            {{- if gt (len .) 1 }} among {{ len . }} hosts{{ end }}
            {{- end }}.
          runbook_url: docs/alerts.md#stepmeterranksmissing
          dashboard_path: &dashboard "/d/stepmeter-run?var-cluster={{ $labels.cluster | urlquery }}\
            &var-namespace={{ $labels.namespace | urlquery }}&var-user={{ $labels.user | urlquery }}\
            &var-run={{ $labels.run | urlquery }}"

      - alert: StepmeterRunDied
        expr: |
          (
            max_over_time(run:stepmeter_live_ranks:count[30m]) unless run:stepmeter_finished_start:timestamp
            or sum without (state) (run:stepmeter_ranks:count{state="crashed"})
          )
          unless run:stepmeter_live_ranks:count
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.run | printf "%q" }}
            has crashed, been cancelled or gone out of sight: {{ $value }} ranks did not finish.
          runbook_url: docs/alerts.md#stepmeterrundied
          dashboard_path: *dashboard

      - alert: StepmeterStalled
        expr: |
          (
            # In training, with no warm-up or pause in that time.
            (
              run:stepmeter_idle:seconds > scalar(setting:stepmeter_stall:seconds)
              and on (cluster, namespace, user, run) run:stepmeter_ranks:count{state="stalled"}
              unless on (cluster, namespace, user, run) (
                time() - max_over_time(timestamp(run:stepmeter_ranks:count{state=~"warmup|paused"})[1h:1m])
                < scalar(setting:stepmeter_stall:seconds)
              )
              unless run:stepmeter_finished_start:timestamp
            )
            # In warm-up, in a pause, or behind ranks that have finished.
            or (
              run:stepmeter_idle:seconds > scalar(setting:stepmeter_stall_in_pause:seconds)
              and on (cluster, namespace, user, run) run:stepmeter_ranks:count{state=~"warmup|paused|stalled"}
            )
            # Restarting again and again without a step.
            or (
              0 * (changes(run:stepmeter_newest_start:timestamp[30m]) >= 3) + 1800
              and last_over_time(run:stepmeter_live_ranks:count[10m] offset 30m)
              and last_over_time(run:stepmeter_live_ranks:count[10m])
              unless on (cluster, namespace, user, run) last_over_time(run:stepmeter_ranks:count{state="training"}[30m])
              unless last_over_time(run:stepmeter_finished_start:timestamp[30m])
            )
          )
          unless on (cluster, namespace, user, run) ALERTS{alertname="StepmeterRanksMissing"}
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: 'Run {{ $labels.run | printf "%q" }} has completed no step for {{ $value | humanizeDuration }}.'
          runbook_url: docs/alerts.md#stepmeterstalled
          dashboard_path: *dashboard

      - alert: StepmeterMFURegression
        expr: |
          max by (cluster, namespace, user, run) (
            1 - run:stepmeter_speed:recent / run:stepmeter_speed:baseline and run:stepmeter_regressed:info{signal="mfu"}
          )
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $run := printf "cluster=%q,namespace=%q,user=%q,run=%q"
            $labels.cluster $labels.namespace $labels.user $labels.run -}}
            Run {{ $labels.run | printf "%q" }} has an MFU of
            {{ range printf "run:stepmeter_speed:recent{%s}" $run | query }}{{ .Value | humanizePercentage }}{{ end }},
            against its baseline of
            {{ range printf "run:stepmeter_speed:baseline{%s}" $run | query }}{{ humanizePercentage .Value }}{{ end }}:
            a drop of {{ $value | humanizePercentage }}.
          runbook_url: docs/alerts.md#stepmetermfuregression
          dashboard_path: *dashboard

      - alert: StepmeterThroughputRegression
        expr: |
          max by (cluster, namespace, user, run) (
            1 - run:stepmeter_speed:recent / run:stepmeter_speed:baseline
            and run:stepmeter_regressed:info{signal="tokens"}
          )
        for: 0m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $run := printf "cluster=%q,namespace=%q,user=%q,run=%q"
            $labels.cluster $labels.namespace $labels.user $labels.run -}}
            Run {{ $labels.run | printf "%q" }} trains on
            {{ range printf "run:stepmeter_speed:recent{%s}" $run | query }}{{ .Value | humanize }}{{ end }}
            tokens/s a rank, against its baseline of
            {{ range printf "run:stepmeter_speed:baseline{%s}" $run | query }}{{ .Value | humanize }}{{ end }}:
            a drop of {{ $value | humanizePercentage }}.
          runbook_url: docs/alerts.md#stepmeterthroughputregression
          dashboard_path: *dashboard

      - alert: StepmeterMFUBelowFloor
        expr: |
          avg_over_time(run:stepmeter_mfu:ratio[15m]) < scalar(setting:stepmeter_mfu_floor:ratio)
          and on (cluster, namespace, user, run) run:stepmeter_watched:timestamp
          unless on (cluster, namespace, user, run) ALERTS{alertname="StepmeterMFURegression"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.run | printf "%q" }} has an MFU of {{ $value | humanizePercentage }}, under the floor of
            {{ range query "setting:stepmeter_mfu_floor:ratio" }}{{ .Value | humanizePercentage }}{{ end }}.
          runbook_url: docs/alerts.md#stepmetermfubelowfloor
          dashboard_path: *dashboard

      - alert: StepmeterMFUAboveOne
        expr: |
          last_over_time(run:stepmeter_mfu:ratio[15m]) > 1
          and on (cluster, namespace, user, run) run:stepmeter_watched:timestamp
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.run | printf "%q" }}
            reports an MFU of {{ $value | humanizePercentage }}: its FLOPs count or its peak is wrong.
          runbook_url: docs/alerts.md#stepmetermfuaboveone
          dashboard_path: *dashboard

      # Five spells in an hour, or three more than the run usually has in three hours. Fewer keep it firing.
      - alert: StepmeterSlowSteps
        expr: |
          (
            (
              sum_over_time(run:stepmeter_slow_seconds:increase1m[1h])
              / sum_over_time(run:stepmeter_steady_seconds:increase1m[1h])
              > scalar(setting:stepmeter_slow_steps:ratio)
              and count_over_time(run:stepmeter_slow_spells:info[1h:1m]) >= 5 - 2 * run:stepmeter_slow_steps_alert:bool
            )
            or (
              sum_over_time(run:stepmeter_slow_seconds:increase1m[3h])
              / sum_over_time(run:stepmeter_steady_seconds:increase1m[3h])
              > scalar(setting:stepmeter_slow_steps:ratio)
              and run:stepmeter_slow_spells:count3h
                >= run:stepmeter_slow_spells:median1d + 3 - run:stepmeter_slow_steps_alert:bool
            )
          )
          and on (cluster, namespace, user, run) (run:stepmeter_watched:timestamp unless run:stepmeter_regressed:info)
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.run | printf "%q" }}
            loses {{ $value | humanizePercentage }} of its training time to occasional slow steps.
          runbook_url: docs/alerts.md#stepmeterslowsteps
          dashboard_path: *dashboard

      - alert: StepmeterStraggler
        expr: run:stepmeter_straggler:ratio
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.run | printf "%q" }} waits for rank {{ $labels.rank }} on {{ $labels.host | printf "%q" }}
            during {{ $value | humanizePercentage }} of each step. Cause: {{ $labels.cause }}.
          runbook_url: docs/alerts.md#stepmeterstraggler
          dashboard_path: *dashboard

      # The median keeps one long wait, as at the start of an epoch, from counting.
      - alert: StepmeterDataStarvation
        expr: |
          quantile_over_time(0.5, run:stepmeter_data_wait:ratio[15m]) > scalar(setting:stepmeter_data_wait:ratio)
          and run:stepmeter_live_ranks:count
          unless on (cluster, namespace, user, run) ALERTS{alertname="StepmeterStraggler", cause="data"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Run {{ $labels.run | printf "%q" }}
            waits for data during {{ $value | humanizePercentage }} of its training time.
          runbook_url: docs/alerts.md#stepmeterdatastarvation
          dashboard_path: *dashboard

      - alert: StepmeterExporterDown
        expr: count by (cluster, namespace, job) (instance:stepmeter_up:bool == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Prometheus cannot scrape {{ $value }} of the exporters of job {{ $labels.job | printf "%q" }}.'
          runbook_url: docs/alerts.md#stepmeterexporterdown

  # The only rules that read more than a few hours. They read one series a run, and four times less often.
  - name: stepmeter-baseline
    interval: 4m
    rules:
      # The median of the last six healthy hours, less an allowance for having seen few minutes: 1.1% at 20, 0.3%
      # at 360. A regression keeps its baseline from growing old.
      - record: run:stepmeter_usual_speed:median6h
        expr: |
          (run:stepmeter_speed:baseline and run:stepmeter_regressed:info)
          or (
            quantile_over_time(0.5, run:stepmeter_healthy_speed:rate1m[6h])
            * (1 - 0.05 / sqrt(count_over_time(run:stepmeter_healthy_speed:rate1m[6h]) >= 20))
            and run:stepmeter_watched:timestamp
          )
      - record: run:stepmeter_usual_speed:max7d
        expr: max_over_time(run:stepmeter_usual_speed:median6h[7d]) and run:stepmeter_watched:timestamp
      # About one standard deviation, measured on the fast side, where saves and regressions are not.
      - record: run:stepmeter_speed_spread:ratio
        expr: |
          (
            (
              quantile_over_time(0.85, run:stepmeter_healthy_speed:rate1m[6h])
              / quantile_over_time(0.5, run:stepmeter_healthy_speed:rate1m[6h]) - 1
              and count_over_time(run:stepmeter_healthy_speed:rate1m[6h]) >= 20
            )
            or last_over_time(run:stepmeter_speed_spread:ratio[15m])
          )
          and run:stepmeter_watched:timestamp
      - record: run:stepmeter_slow_spells:median1d
        expr: |
          (run:stepmeter_slow_spells:median1d and run:stepmeter_slow_steps_alert:bool == 1)
          or (quantile_over_time(0.5, run:stepmeter_slow_spells:count3h[1d]) and run:stepmeter_slow_spells:count3h)
