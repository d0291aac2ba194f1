# Prometheus rules for sentkit servers. docs/observability.md explains each alert.
# The chart replaces the two `job` matchers with those of its own pods, so every selector needs one.
# A rule sums over replicas and step instances, and keeps the namespace, job, model and release apart.
groups:
  - name: sentkit-requests
    rules:
      - record: sentkit:failures:increase5m
        expr: sum by (namespace, job, model, release, cause) (increase(sentkit_request_failures_total{job!=""}[5m]))
      # A request that fails in the engine or after it is in both terms, which can halve a fraction of this.
      - record: sentkit:requests:increase5m
        expr: |
          sum by (namespace, job, model, release) (
            increase(sentkit_request_duration_seconds_count{job!=""}[5m]) or sentkit:failures:increase5m{job!=""}
          )

      - alert: SentkitErrors
        expr: |
          sum without (cause) (sentkit:failures:increase5m{job!="", cause=~"internal|unloaded"}) >= 5
          > 0.01 * sentkit:requests:increase5m{job!=""}
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.model }} ({{ $labels.release }}) failed {{ printf "%.0f" $value }} requests in 5 minutes.'
          description: Read the server's log. If the release is new, roll it back.

      - alert: SentkitOverload
        expr: |
          sum without (cause) (sentkit:failures:increase5m{job!="", cause=~"overload|deadline"}) >= 10
          > 0.01 * sentkit:requests:increase5m{job!=""}
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: '{{ $labels.model }} ({{ $labels.release }}) had no capacity for {{ printf "%.0f" $value }} requests in 5 minutes.'
          description: Add replicas, or reduce the callers' request rate.

      - alert: SentkitBadInput
        expr: |
          sum without (cause) (sentkit:failures:increase5m{job!="", cause="invalid_input"}) >= 10
          > 0.05 * sentkit:requests:increase5m{job!=""}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.model }} ({{ $labels.release }}) rejected {{ printf "%.0f" $value }} invalid requests in 5 minutes.'
          description: A caller sends texts that are too long or not UTF-8. Its errors name the item.

      # Triton counts a step's failure up to twice for the ensemble, so the factor 3 excludes those.
      - alert: SentkitUnclassifiedFailures
        expr: |
          sum by (namespace, job, model) (increase(nv_inference_request_failure{job!=""}[5m])) >= 20
          > 3 * sum by (namespace, job, model) (sentkit:failures:increase5m{job!=""})
            + 0.1 * sum by (namespace, job, model) (sentkit:requests:increase5m{job!=""})
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Triton fails requests to {{ $labels.model }} outside its steps.
          description: A caller sends malformed tensors or cancels its requests, or a step's process has died.

      - alert: SentkitHighLatency
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, model, release, le) (
            rate(sentkit_request_duration_seconds_bucket{job!=""}[5m])
          )) > 1.0
          and sum by (namespace, job, model, release) (increase(sentkit_request_duration_seconds_count{job!=""}[5m])) >= 20
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The p99 latency of {{ $labels.model }} ({{ $labels.release }}) is {{ humanizeDuration $value }}.
          description: Add replicas, or send fewer texts in each request.

  - name: sentkit-availability
    rules:
      # It needs no `up`, because a deleted pod has none.
      - alert: SentkitServerDown
        expr: |
          group by (namespace, job, model) (last_over_time(sentkit_texts_total{job!=""}[1d]))
          unless group by (namespace, job, model) (sentkit_texts_total{job!=""})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica of {{ $labels.model }} exports metrics.
          description: Check the pods or the process, and their logs. Silence this for a day if the model was removed.

      # The first term also matches a replica that has never started.
      - alert: SentkitReplicaDown
        expr: |
          up{job=~".*sentkit.*"} == 0
          or (up{job!=""} == 0 and on (namespace, job, instance) last_over_time(sentkit_texts_total{job!=""}[1d]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          description: Read that replica's log, and check its memory limit and its probes.

  - name: sentkit-drift
    interval: 1m
    rules:
      # Only releases that are loaded, because the reference gauges of the others are gone.
      - record: sentkit:texts:increase1h
        expr: |
          sum by (namespace, job, model, release) (increase(sentkit_texts_total{job!=""}[1h])) >= 100
          and on (namespace, job, model, release) sentkit_texts_total{job!=""}
      # Three standard errors of the difference of two fractions, at their largest variance of 0.25.
      # The baseline is the reference, or else the release's own previous day.
      - record: sentkit:drift:sampling_error
        expr: |
          1.5 * sqrt(1 / sentkit:texts:increase1h{job!=""} + 1 / (
            max by (namespace, job, model, release) (sentkit_reference_texts{job!=""})
            or sum by (namespace, job, model, release) (increase(sentkit_texts_total{job!=""}[1d] offset 1h)) >= 100
          ))

      # Each score is the largest difference between a live fraction and its baseline, less the sampling error.
      # A label's fraction is of the texts, which a multilabel head's labels do not sum to. A regression head has no
      # confidence to count them by, and one label, an interval of scores, for each.
      - record: sentkit:drift:score
        labels: { statistic: label }
        expr: |
          max without (label) (abs(
            sum by (namespace, job, model, release, head, label) (increase(sentkit_predictions_total{job!=""}[1h]))
            / ignoring (label) group_left () (
              sum by (namespace, job, model, release, head) (increase(sentkit_confidence_count{job!=""}[1h]))
              or sum by (namespace, job, model, release, head) (increase(sentkit_predictions_total{job!=""}[1h]))
            )
            - (
              max by (namespace, job, model, release, head, label) (sentkit_reference_label_fraction{job!=""})
              or on (namespace, job, model, release)
              sum by (namespace, job, model, release, head, label) (increase(sentkit_predictions_total{job!=""}[1d] offset 1h))
              / ignoring (label) group_left () (
                sum by (namespace, job, model, release, head) (increase(sentkit_confidence_count{job!=""}[1d] offset 1h))
                or sum by (namespace, job, model, release, head) (increase(sentkit_predictions_total{job!=""}[1d] offset 1h))
              )
            )
          )) - ignoring (head) group_left sentkit:drift:sampling_error{job!=""}
      # The buckets are cumulative, so this is the Kolmogorov-Smirnov distance.
      - record: sentkit:drift:score
        labels: { statistic: confidence }
        expr: |
          max without (le) (abs(
            sum by (namespace, job, model, release, head, le) (increase(sentkit_confidence_bucket{job!=""}[1h]))
            / ignoring (le) group_left
            sum by (namespace, job, model, release, head) (increase(sentkit_confidence_bucket{job!="", le="+Inf"}[1h]))
            - (
              max by (namespace, job, model, release, head, le) (sentkit_reference_confidence_fraction{job!=""})
              or on (namespace, job, model, release)
              sum by (namespace, job, model, release, head, le) (increase(sentkit_confidence_bucket{job!=""}[1d] offset 1h))
              / ignoring (le) group_left
              sum by (namespace, job, model, release, head) (increase(sentkit_confidence_bucket{job!="", le="+Inf"}[1d] offset 1h))
            )
          )) - ignoring (head) group_left sentkit:drift:sampling_error{job!=""}
      - record: sentkit:drift:score
        labels: { statistic: truncation }
        expr: |
          sum by (namespace, job, model, release) (increase(sentkit_truncated_texts_total{job!=""}[1h]))
          / sentkit:texts:increase1h{job!=""}
          - (
            max by (namespace, job, model, release) (sentkit_reference_truncated_fraction{job!=""})
            or sum by (namespace, job, model, release) (increase(sentkit_truncated_texts_total{job!=""}[1d] offset 1h))
            / sum by (namespace, job, model, release) (increase(sentkit_texts_total{job!=""}[1d] offset 1h))
          ) - sentkit:drift:sampling_error{job!=""}
      # With no reference the baseline is 0, so that traffic which was unreadable from the start also alerts.
      - record: sentkit:drift:score
        labels: { statistic: unknown_tokens }
        expr: |
          sum by (namespace, job, model, release) (increase(sentkit_unknown_token_fraction_sum{job!=""}[1h]))
          / sentkit:texts:increase1h{job!=""}
          - (
            max by (namespace, job, model, release) (sentkit_reference_unknown_token_fraction{job!=""})
            + sentkit:drift:sampling_error{job!=""}
            or 1.5 / sqrt(sentkit:texts:increase1h{job!=""})
          )

      - alert: SentkitLabelDrift
        expr: sentkit:drift:score{job!="", statistic="label"} > 0.15
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The labels of {{ $labels.model }} ({{ $labels.release }}, head {{ $labels.head }}) differ from their baseline.
          description: Read a sample of the traffic. Its sentiment, its subject or its language has changed.

      - alert: SentkitConfidenceDrift
        expr: sentkit:drift:score{job!="", statistic="confidence"} > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The confidence of {{ $labels.model }} ({{ $labels.release }}, head {{ $labels.head }}) differs from its baseline.
          description: The traffic is unlike the validation posts. Label a sample of it, and evaluate the model on that.

      - alert: SentkitTruncationDrift
        expr: sentkit:drift:score{job!="", statistic="truncation"} > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.model }} ({{ $labels.release }}) truncates more texts than its baseline.'
          description: Use a model with a larger length limit, or one that scores long texts in windows.

      - alert: SentkitUnknownTokens
        expr: sentkit:drift:score{job!="", statistic="unknown_tokens"} > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.model }} ({{ $labels.release }}) receives texts that are outside its vocabulary.'
          description: Check the language and the encoding of the traffic. The labels of those texts are unreliable.
