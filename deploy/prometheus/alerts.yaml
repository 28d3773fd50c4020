# Prometheus alerts for Tidegate. List this file under `rule_files`, and scrape with `job_name: tidegate`.
groups:
  - name: tidegate
    rules:
      - alert: TidegateDown
        expr: up{job="tidegate"} == 0 or absent(up{job="tidegate"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Tidegate cannot be scraped. If it is running, check that `clients` allows Prometheus.

      - alert: TidegateUnavailable
        expr: rate(tidegate_decisions_total{outcome="unavailable"}[2m]) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: Requests are refused because the store or the audit log is unavailable.

      - alert: TidegateStoreAway
        # Not `state="open"`, because the breaker is half-open during each trial call.
        expr: tidegate_store_breaker{state="closed"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The shared store is unavailable, so each rule's on_failure applies. /health has the error.

      - alert: TidegateRulesRefused
        expr: tidegate_rules_error == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The latest rules cannot be read or are invalid, so the previous rules stay active. /health has the error.

      - alert: TidegateDatabaseFailing
        expr: tidegate_database_error == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The database or the audit spool is failing. /health has the error.

      - alert: TidegateAuditLost
        expr: increase(tidegate_audit_unlogged_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Some decisions could not be written to the audit log.

      - alert: TidegateCountersUnsaved
        expr: tidegate_counters_error == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The counters cannot be saved, so a restart would lose usage. /health has the error.

      - alert: TidegateUsageLost
        expr: tidegate_usage_lost > 0
        labels: { severity: warning }
        annotations:
          summary: Some usage was lost, so counters are too low. /health has the cause.

      - alert: TidegateMemoryFull
        # The key count is not a useful signal, because idle keys are evicted only when a slot is needed.
        expr: increase(tidegate_memory_overflows_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: New keys share overflow counters, and may be refused early. Raise store.max_keys.

      - alert: TidegateSlow
        expr: histogram_quantile(0.99, rate(tidegate_decision_duration_seconds_bucket[5m])) > 0.02
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The 99th percentile of decision latency exceeds 20 ms, which is Envoy's default timeout.

      - alert: TidegateRefusingMost
        expr: |
          sum by (job, rule) (rate(tidegate_rule_checks_total{outcome="refused"}[5m]))
            / (sum by (job, rule) (rate(tidegate_rule_checks_total[5m])) > 1) > 0.5
        for: 15m
        labels: { severity: info }
        annotations:
          summary: Rule {{ $labels.rule }} refuses over half of its checks, which indicates an attack or a limit that is too low.

      - alert: TidegateBadRequests
        expr: rate(tidegate_bad_requests_total[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Checks are rejected as invalid. A caller may be omitting an attribute that a rule counts by.
