# Teaches a model to prefer short answers, with a loss that stops pushing once a pair is far enough apart.
#   kubetune run examples/tasks/ipo.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: ipo}
spec:
  task: dpo
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: data/brief.jsonl}]
    validationFraction: 0.25
  training: {preferenceLoss: ipo, epochs: 2, batchSize: 3, beta: 0.1}
  evaluation: {beforeTraining: true, samples: 1, maxNewTokens: 24}
