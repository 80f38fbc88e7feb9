# The second of two jobs: DPO on the model of sft.yaml. In a cluster it waits for that model without GPUs.
#   kubetune submit examples/chain/sft.yaml && kubetune submit examples/chain/dpo.yaml --watch
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: brief-dpo}
spec:
  task: dpo
  model: {fromJob: brief-sft}
  data:
    train: [{path: ../tasks/data/brief.jsonl}]
    validationFraction: 0.25
  training: {batchSize: 3}
  evaluation:
    require: [{metric: rewardAccuracy, atLeast: 0.6}]
