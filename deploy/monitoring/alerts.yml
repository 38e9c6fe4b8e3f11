groups:
  - name: muster
    rules:
      - alert: MusterJobStalled
        # Summed, so that a verdict that changes during one stall does not restart the wait.
        expr: sum without (verdict) (muster_verdict{verdict!~"healthy|unobserved"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The job at {{ $labels.instance }} is not advancing. Ask `muster why`."

      - alert: MusterRankBlamed
        expr: muster_culprit_info
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} holds the job up."

      - alert: MusterJobRestarted
        expr: delta(muster_generation[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The job at {{ $labels.instance }} has restarted. Ask `muster events`."

      - alert: MusterDaemonDown
        # A daemon that exits in good order removes its http-target.json, and so its `up`.
        expr: up{job="muster"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer. Training may go on."

      - alert: MusterLossNotFinite
        expr: muster_loss * 0 != 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The loss of the job at {{ $labels.instance }} is not finite."

      - alert: MusterStepsSlower
        expr: >
          quantile_over_time(0.5, muster_step_median_seconds[5m])
          > 1.25 * quantile_over_time(0.5, muster_step_median_seconds[1h] offset 5m)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Steps at {{ $labels.instance }} are over 25% slower. Ask `muster stragglers`."

      - alert: MusterStraggler
        # Lateness is from the latest sample, which may be an old one.
        expr: >
          muster_straggler_delay_seconds
          > on (job, instance) group_left () (0.1 * muster_step_median_seconds)
          and on (job, instance) changes(muster_lateness_step[10m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.host }} is {{ $value | humanizeDuration }} late."

      - alert: MusterExpertsDropRows
        expr: rate(muster_expert_dropped_total[5m]) > 0.01 * rate(muster_expert_rows_total[5m])
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Layer {{ $labels.layer }} drops over 1% of its rows. Ask `muster experts`."
