# Teaches a model to prefer short answers.
#   kubetune run examples/tasks/dpo.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: dpo}
spec:
  task: dpo
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: data/brief.jsonl}]
    validationFraction: 0.25
  training: {epochs: 4, batchSize: 3, beta: 0.1}
  evaluation: {beforeTraining: true, samples: 1, maxNewTokens: 24}
