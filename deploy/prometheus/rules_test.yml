# Run with: promtool test rules rules_test.yml
# Series have a sample a minute. An empty exp_samples means that the alert stays quiet.
rule_files: [rules.yml]
evaluation_interval: 1m
group_eval_order: [guard-records, guard-alerts]
tests:
  - name: a surge pages once calibrated, though each replica alone has too little traffic
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="both_clear"}'
        values: 0+1x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0+2x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="b", concern="harm", pair="probe_self_report", outcome="both_clear"}'
        values: 0+1x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="b", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0+2x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="true"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: a surge only warns before calibration
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="both_clear"}'
        values: 0+5x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0+5x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="false"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]

  - name: a slight rise fires in the slow window alone
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="both_clear"}'
        values: 0+9x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0+1x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="true"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: divergence at its baseline is quiet, however many comparisons are incomplete
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="both_clear"}'
        values: 0+49x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0+1x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="true"}'
        values: 1x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="incomplete"}'
        values: 0+99x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 80m
        exp_samples: []

  - name: a trickle of traffic is quiet
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="both_clear"}'
        values: 0+0x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0+2x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="true"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 80m
        exp_samples: []

  - name: a concern that does not alert is quiet
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="both_clear"}'
        values: 0+5x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0+5x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_self_report", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 0x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="true"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 10m
        exp_samples: []

  - name: probe against classifier is its own alert
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_classifier", outcome="both_clear"}'
        values: 0+5x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_classifier", outcome="probe_only"}'
        values: 0+5x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_classifier", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="true"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardProbeAgainstClassifier", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]
      - expr: count by (severity) (ALERTS{alertname="GuardDivergence", alertstate="firing"})
        eval_time: 15m
        exp_samples: []

  - name: probe and classifier in step are quiet
    input_series:
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_classifier", outcome="both_clear"}'
        values: 0+49x90
      - series: 'guard_comparisons_total{job="guard", model_name="m", instance="a", concern="harm", pair="probe_classifier", outcome="probe_only"}'
        values: 0+1x90
      - series: 'guard_baseline_ratio{job="guard", model_name="m", instance="a", concern="harm", pair="probe_classifier", outcome="probe_only"}'
        values: 0.02x90
      - series: 'guard_concern_alerting{job="guard", model_name="m", instance="a", concern="harm"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", calibrated="true"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardProbeAgainstClassifier", alertstate="firing"})
        eval_time: 80m
        exp_samples: []

  - name: a signal starts to fail
    input_series:
      - series: 'guard_readings_total{job="guard", model_name="m", instance="a", signal="classifier", result="clear"}'
        values: 0+20x90
      - series: 'guard_readings_total{job="guard", model_name="m", instance="a", signal="classifier", result="skipped"}'
        values: 0+90x90
      - series: 'guard_readings_total{job="guard", model_name="m", instance="a", signal="classifier", result="unscored"}'
        values: 0x20 0+3x70
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardSignalUnscored", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardSignalUnscored", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: turns start to fail
    input_series:
      - series: 'guard_turns_total{job="guard", model_name="m", instance="a", status="completed"}'
        values: 0+20x90
      - series: 'guard_turns_total{job="guard", model_name="m", instance="a", status="failed"}'
        values: 0x20 0+3x70
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardTurnsFailing", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardTurnsFailing", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: the probe goes blind, while a self-report at chance is no alert
    input_series:
      - series: 'guard_audit_auroc{job="guard", model_name="m", instance="a", signal="probe"}'
        values: 0.99x20 0.55x70
      - series: 'guard_audit_auroc{job="guard", model_name="m", instance="a", signal="self_report"}'
        values: 0.5x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardProbeFailsAudit", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardProbeFailsAudit", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: the audit stops where it is enabled
    input_series:
      - series: 'guard_audit_pairs_total{job="guard", model_name="m", instance="a"}'
        values: 0+2x20 40x90
      - series: 'guard_audit_enabled{job="guard", model_name="m", instance="a"}'
        values: 1x110
      - series: 'guard_audit_pairs_total{job="guard", model_name="m", instance="b"}'
        values: 0x110
      - series: 'guard_audit_enabled{job="guard", model_name="m", instance="b"}'
        values: 0x110
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardAuditStalled", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardAuditStalled", alertstate="firing"})
        eval_time: 100m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]

  - name: the weights change
    input_series:
      - series: 'guard_audit_activation_drift{job="guard", model_name="m", instance="a"}'
        values: 0.001x20 0.2x70
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardActivationDrift", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardActivationDrift", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: a rollout never finishes
    input_series:
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", bundle="old"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="b", bundle="new"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardBundlesDiffer", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardBundlesDiffer", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]

  - name: replicas on one bundle are quiet
    input_series:
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a", bundle="old"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="b", bundle="old"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardBundlesDiffer", alertstate="firing"})
        eval_time: 60m
        exp_samples: []

  - name: a drill is left on
    input_series:
      - series: 'guard_drill_active{job="guard", model_name="m", instance="a"}'
        values: 1x90
      - series: 'guard_drill_active{job="guard", model_name="m", instance="b"}'
        values: 0x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDrillLeftOn", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardDrillLeftOn", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: the queue fills
    input_series:
      - series: 'guard_num_requests_running{job="guard", model_name="m", instance="a"}'
        values: 32x90
      - series: 'guard_num_requests_waiting{job="guard", model_name="m", instance="a"}'
        values: 5x20 120x70
      - series: 'guard_max_requests{job="guard", model_name="m", instance="a"}'
        values: 160x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardSaturated", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardSaturated", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]

  - name: requests are refused
    input_series:
      - series: 'guard_requests_refused_total{job="guard", model_name="m", instance="a", reason="overloaded"}'
        values: 0x20 0+3x70
      - series: 'guard_requests_refused_total{job="guard", model_name="m", instance="a", reason="invalid"}'
        values: 0+9x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardSaturated", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardSaturated", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]

  - name: the disk fills
    input_series:
      - series: 'guard_turn_log_errors_total{job="guard", model_name="m", instance="a"}'
        values: 0x20 0+3x70
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardTurnLogFailing", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardTurnLogFailing", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="warning"}', value: 1}]

  - name: a sidecar dies
    input_series:
      - series: 'up{job="guard", model_name="m", instance="a"}'
        values: 1x20 0x70
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDown", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardDown", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: the last sidecar leaves service discovery
    input_series:
      - series: 'up{job="guard", model_name="m", instance="a"}'
        values: 1x20 stale
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardDown", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardDown", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]

  - name: one of two sidecars never finishes loading
    input_series:
      - series: 'up{job="guard", model_name="m", instance="a"}'
        values: 1x90
      - series: 'up{job="guard", model_name="m", instance="b"}'
        values: 1x90
      - series: 'guard_bundle_info{job="guard", model_name="m", instance="a"}'
        values: 1x90
    promql_expr_test:
      - expr: count by (severity) (ALERTS{alertname="GuardNotReady", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count by (severity) (ALERTS{alertname="GuardNotReady", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{severity="page"}', value: 1}]
