groups:
  - name: kubetune
    rules:
      - alert: KubetuneOperatorDown
        # The second part is for one release of several. With its ServiceMonitor, the chart asks for its own instead.
        expr: |
          absent(kubetune_jobs)
          or count by (namespace, job) (present_over_time(kubetune_jobs[1h]))
            unless count by (namespace, job) (kubetune_jobs) unless on () absent(kubetune_jobs)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A kubetune operator is not reporting. Its running jobs go on, but none starts or restarts.

      - alert: KubetuneReconcileErrors
        expr: sum(rate(kubetune_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The kubetune operator keeps failing to reconcile. Its log names the jobs.

      - alert: KubetuneJobFailed
        expr: max by (job_namespace, job_name) (kubetune_job_phase{phase="Failed"}) == 1
        labels: {severity: warning}
        annotations:
          summary: FineTuneJob {{ $labels.job_namespace }}/{{ $labels.job_name }} has failed. Its status says why.

      - alert: KubetuneJobNotStarting
        expr: |
          max by (job_namespace, job_name) (kubetune_job_phase{phase=~"Pending|Restarting"}) == 1
          unless on (job_namespace, job_name) kubetune_job_awaiting_upstream
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: FineTuneJob {{ $labels.job_namespace }}/{{ $labels.job_name }} cannot start. Its status says why.

      - alert: KubetuneJobRestartingOften
        expr: sum by (job_namespace, job_name) (increase(kubetune_job_restarts_total[1h])) > 5
        labels: {severity: warning}
        annotations:
          summary: FineTuneJob {{ $labels.job_namespace }}/{{ $labels.job_name }} keeps losing its pods.

      - alert: KubetuneNoRecentCheckpoint
        # The step that the job had reached two hours ago is in no checkpoint yet.
        expr: |
          max by (job_namespace, job_name) (kubetune_train_step)
            > max by (job_namespace, job_name) (kubetune_train_step offset 2h)
          unless max by (job_namespace, job_name) (kubetune_checkpoint_step)
            >= max by (job_namespace, job_name) (kubetune_train_step offset 2h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: FineTuneJob {{ $labels.job_namespace }}/{{ $labels.job_name }} would lose two hours of work in a crash.
