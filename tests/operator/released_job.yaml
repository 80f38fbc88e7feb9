# A running job as release 0.1.0 stored it, with the defaults of its CRD.
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: demo, namespace: team, uid: job-uid, generation: 1}
spec:
  task: sft
  model:
    name: base
    revision: main
    fromScratch: false
    config: {}
    dtype: auto
    quantization: none
    specialTokens: {}
    extraTokens: []
    train: []
    freeze: []
    trustRemoteCode: false
  adapter: {rank: 16, alpha: 32.0, dropout: 0.0, loraPlusRatio: 1.0, trainEmbeddings: false, adaloraEvery: 1}
  data:
    train:
    - {path: train.jsonl, split: train, revision: main}
    validation: []
    validationFraction: 0.0
    columns: {}
    template: auto
    trainOnPrompt: false
    maxLength: 2048
    shuffle: true
  training:
    epochs: 1.0
    batchSize: 16
    schedule: cosine
    minLearningRateRatio: 0.0
    warmupRatio: 0.03
    optimizer: adamw
    betas: [0.9, 0.999]
    epsilon: 1.0e-08
    weightDecay: 0.0
    maxGradNorm: 1.0
    labelSmoothing: 0.0
    seed: 42
  evaluation: {beforeTraining: false}
  checkpoint: {everyMinutes: 10.0, keep: 2}
  export: {merged: true, adapter: true, dtype: auto}
  runtime: {strategy: auto}
  cluster:
    nodes: 2
    gpusPerNode: 1
    backend: job
    storage: {size: 100Gi, deleteWithJob: false}
    maxRestarts: 3
    terminationGracePeriodSeconds: 120
    resources:
      requests: {}
      limits: {}
    env: []
    envFrom: []
    volumes: []
    volumeMounts: []
    nodeSelector: {}
    tolerations: []
    imagePullSecrets: []
    securityContext:
      runAsUser: 65532
      runAsGroup: 65532
      fsGroup: 65532
      supplementalGroups: []
    podLabels: {}
    podAnnotations: {}
  suspend: false
status:
  observedGeneration: 1
  phase: Running
  conditions:
  - {type: Succeeded, status: 'False', reason: Running, message: '', observedGeneration: 1, lastTransitionTime: '2030-01-01T00:00:00Z'}
  - {type: Failed, status: 'False', reason: Running, message: '', observedGeneration: 1, lastTransitionTime: '2030-01-01T00:00:00Z'}
  - {type: Ready, status: 'False', reason: Running, message: Attempt 1 is running as demo-7d3e5-1., observedGeneration: 1,
    lastTransitionTime: '2030-01-01T00:00:00Z'}
  - {type: Reconciling, status: 'True', reason: Running, message: Attempt 1 is running as demo-7d3e5-1., observedGeneration: 1,
    lastTransitionTime: '2030-01-01T00:00:00Z'}
  - {type: Stalled, status: 'False', reason: Running, message: '', observedGeneration: 1, lastTransitionTime: '2030-01-01T00:00:00Z'}
  runId: 6a73ca4caa
  attempt: 1
  restarts: 0
  restartsByReason: {}
  failures: 0
  startTime: '2030-01-01T00:00:00Z'
  child:
    name: demo-7d3e5-1
    backend: job
    nodes: 2
    claimName: demo-workspace
    specHash: f3e2b8ed6a
    exportHash: 44136fa355
    uid: uid-0
    podUids: [uid-1, uid-2]
    stopped: false
