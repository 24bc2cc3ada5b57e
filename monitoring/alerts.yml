# Prometheus alert rules for specdial. Name this file under `rule_files`.
# Each ratio also asks for enough traffic, so that an idle server raises nothing.
groups:
  - name: specdial
    rules:
      - alert: SpecdialSelfCheckDroppedAPath
        expr: sglang:specdial_self_check{result="dropped"} == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} dropped a path that gave wrong logits at start-up."
          description: It serves without that path. `specdial status URL` names it.

      - alert: SpecdialSelfCheckSkipped
        expr: sglang:specdial_self_check{result="skipped", engine_type!="prefill"} == 1
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} started without its self-check."
          description: Remove --speculative-skip-self-check, or read the reason in its log.

      # Lookup alone has no draft to mend, and its trials accept little where nothing repeats.
      - alert: SpecdialLowAcceptLength
        expr: |
          1 + sum by (job, instance) (rate(sglang:specdial_accepted_tokens_total[10m]))
            / sum by (job, instance) (rate(sglang:specdial_verified_requests_total[10m])) < 1.1
          and sum by (job, instance) (rate(sglang:specdial_verified_requests_total[10m])) > 1
          unless (sum by (job, instance) (rate(sglang:specdial_lookup_accepted_tokens_total[10m])) > 0)
            >= sum by (job, instance) (rate(sglang:specdial_accepted_tokens_total[10m]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} has an accept length of {{ $value | printf "%.2f" }}.'
          description: >-
            The draft is misread, or the target or the traffic has moved away from it. Run
            `specdial draft check` and `specdial draft vocab`.

      - alert: SpecdialLosingTime
        expr: |
          sum by (job, instance, over) (
            rate(sglang:specdial_lost_seconds_total[10m]) - rate(sglang:specdial_saved_seconds_total[10m])
          ) / on (job, instance) group_left
            sum by (job, instance) (rate(sglang:specdial_decode_seconds_total[10m])) > 0.05
          and on (job, instance)
            sum by (job, instance) (rate(sglang:specdial_decode_seconds_total[10m])) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} would decode in an estimated {{ $value | humanizePercentage }}
            less time as {{ $labels.over }}.
          description: Try `specdial set auto URL`, or measure it with `specdial bench`.

      - alert: SpecdialHeldOffByRequests
        expr: |
          sum by (job, instance) (rate(sglang:specdial_decode_seconds_total{reason="unverifiable"}[10m]))
            / sum by (job, instance) (rate(sglang:specdial_decode_seconds_total[10m])) > 0.25
          and sum by (job, instance) (rate(sglang:specdial_decode_seconds_total[10m])) > 0.05
        for: 15m
        labels:
          severity: info
        annotations:
          summary: >-
            Requests keep {{ $labels.instance }} from speculating for
            {{ $value | humanizePercentage }} of its decode time.
          description: "`specdial status URL` names the feature. Send such requests to another replica."

      - alert: SpecdialFlapping
        expr: |
          sum by (job, instance) (rate(sglang:specdial_switches_total[10m]))
            / sum by (job, instance) (rate(sglang:specdial_steps_total[10m])) > 0.2
          and sum by (job, instance) (rate(sglang:specdial_steps_total[10m])) > 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} switches on {{ $value | humanizePercentage }} of its steps."
          description: The load sits at the threshold. Add a gap with `specdial set N URL --resume M`.

      - alert: SpecdialSettingsDiffer
        expr: |
          count by (job, model_name) (
            count by (job, model_name, setting) (sglang:specdial_setting{engine_type!="prefill"} == 1)
          ) > 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: The replicas of {{ $labels.model_name }} have {{ $value }} different settings.
          description: One has missed a live change, or lost it in a restart. Run `specdial set` again.
