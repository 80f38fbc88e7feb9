# Teaches a small model to answer as a larger one does: on the rows' replies, and half of the time on its own.
#   kubetune run examples/tasks/distill.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: distill}
spec:
  task: distill
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  teacher: {name: HuggingFaceTB/SmolLM2-360M-Instruct}
  data:
    train: [{path: data/capitals.jsonl}]
    validation: [{path: data/capitals-reworded.jsonl}]
  sampling: {maxNewTokens: 24}
  training: {epochs: 2, batchSize: 4, divergence: reverse, onPolicyRatio: 0.5}
  evaluation: {beforeTraining: true, samples: 1, maxNewTokens: 24}
