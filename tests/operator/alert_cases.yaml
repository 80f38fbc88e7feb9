# For `promtool test rules`. Each series has one sample a minute.
rule_files: [../../charts/kubetune/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'kubetune_jobs{namespace="a", job="operator", phase="Running"}', values: 0x30 stale}
      - {series: 'kubetune_jobs{namespace="b", job="operator", phase="Running"}', values: 0x50}
    alert_rule_test:
      - {alertname: KubetuneOperatorDown, eval_time: 34m}
      - alertname: KubetuneOperatorDown
        eval_time: 37m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, job: operator}
            exp_annotations:
              summary: A kubetune operator is not reporting. Its running jobs go on, but none starts or restarts.

  - interval: 1m
    input_series:
      - {series: 'kubetune_jobs{phase="Running"}', values: 0x30 stale}
      - {series: kubetune_reconcile_errors_total, values: 0 1 1x8 1+1x30}
    alert_rule_test:
      - {alertname: KubetuneOperatorDown, eval_time: 34m}
      - alertname: KubetuneOperatorDown
        eval_time: 37m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A kubetune operator is not reporting. Its running jobs go on, but none starts or restarts.
      - {alertname: KubetuneReconcileErrors, eval_time: 20m}
      - alertname: KubetuneReconcileErrors
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The kubetune operator keeps failing to reconcile. Its log names the jobs.}

  - interval: 1m
    input_series:
      - {series: 'kubetune_job_phase{job_namespace="a", job_name="bad", phase="Failed"}', values: 0x9 1x40}
      - {series: 'kubetune_job_phase{job_namespace="a", job_name="stuck", phase="Pending"}', values: 1x19 0x30}
      - {series: 'kubetune_job_phase{job_namespace="a", job_name="stuck", phase="Restarting"}', values: 0x19 1x30}
      - {series: 'kubetune_job_phase{job_namespace="a", job_name="waiting", phase="Queued"}', values: 1x50}
      - {series: 'kubetune_job_phase{job_namespace="a", job_name="second", phase="Pending"}', values: 1x50}
      - {series: 'kubetune_job_awaiting_upstream{job_namespace="a", job_name="second"}', values: 1x50}
      - {series: 'kubetune_job_restarts_total{job_namespace="a", job_name="flaky", reason="Crashed"}', values: 1+1x50}
      - {series: 'kubetune_job_restarts_total{job_namespace="a", job_name="calm", reason="Crashed"}', values: 9x50}
    alert_rule_test:
      - {alertname: KubetuneJobFailed, eval_time: 9m}
      - alertname: KubetuneJobFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_name: bad}
            exp_annotations: {summary: FineTuneJob a/bad has failed. Its status says why.}
      - {alertname: KubetuneJobNotStarting, eval_time: 29m}
      - alertname: KubetuneJobNotStarting
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_name: stuck}
            exp_annotations: {summary: FineTuneJob a/stuck cannot start. Its status says why.}
      - {alertname: KubetuneJobRestartingOften, eval_time: 3m}
      - alertname: KubetuneJobRestartingOften
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_name: flaky}
            exp_annotations: {summary: FineTuneJob a/flaky keeps losing its pods.}

  - interval: 1m
    input_series:
      - {series: 'kubetune_train_step{job_namespace="a", job_name="unsaved"}', values: 1+1x140}
      - {series: 'kubetune_train_step{job_namespace="a", job_name="saved"}', values: 1+1x140}
      - {series: 'kubetune_checkpoint_step{job_namespace="a", job_name="saved"}', values: _x100 100x40}
    alert_rule_test:
      - {alertname: KubetuneNoRecentCheckpoint, eval_time: 2h}
      - alertname: KubetuneNoRecentCheckpoint
        eval_time: 2h10m
        exp_alerts:
          - exp_labels: {severity: warning, job_namespace: a, job_name: unsaved}
            exp_annotations: {summary: FineTuneJob a/unsaved would lose two hours of work in a crash.}
