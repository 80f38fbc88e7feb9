# A released chart names the released images here. In a checkout, build them and give their names.
operator:
  image: kubetune-operator:0.1.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  # How often a running job's progress is copied into its status.
  pollSeconds: 10
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

trainer:
  # For jobs that set no cluster.image.
  image: kubetune-trainer:0.1.0
  # The ServiceAccounts that a job may name in cluster.serviceAccountName.
  serviceAccounts: []

crd:
  # Install and upgrade the FineTuneJob CRD. An uninstall leaves it, and so every job.
  install: true
