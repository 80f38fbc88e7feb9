# Teaches a model to prefer short answers, by each reply's mean log-probability and with no reference model.
#   kubetune run examples/tasks/simpo.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: simpo}
spec:
  task: dpo
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: data/brief.jsonl}]
    validationFraction: 0.25
  training: {preferenceLoss: simpo, epochs: 2, batchSize: 3, beta: 2, simpoGamma: 0.5}
  evaluation: {beforeTraining: true, samples: 1, maxNewTokens: 24}
