# Learns to name the largest of three numbers from a reward alone: the replies in the file are never trained on.
#   kubetune run examples/tasks/grpo.yaml --output runs/grpo
#   kubetune evaluate runs/grpo --base
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata:
  name: grpo
spec:
  task: grpo
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: [{path: data/largest.jsonl}]
    test: [{path: data/largest-unseen.jsonl}]
  rewards:
    - type: numericMatch
  sampling:
    maxNewTokens: 32
  training:
    batchSize: 8
    learningRate: 3.0e-4
