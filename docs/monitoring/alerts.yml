groups:
  - name: shardpool
    rules:
      - alert: ShardpoolTimeouts
        expr: rate(shardpool_timeouts_total[5m]) + rate(shardpool_rejected_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} turns callers away; the timeout's message names the longest holder"
      - alert: ShardpoolBackendInTrouble
        expr: shardpool_backend{state!="healthy"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} finds its backend {{ $labels.state }}"
      - alert: ShardpoolLongHold
        expr: shardpool_oldest_lease_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has a lease over a minute old; see holders()"
      - alert: ShardpoolSlowWaits
        expr: histogram_quantile(0.99, rate(shardpool_wait_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} keeps callers queued for over a second; see diagnose()"
      - alert: ShardpoolLeaks
        expr: increase(shardpool_leaked_total[15m]) > 0
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has lost a lease that was never released"
