# Fine-tunes a model on short answers and turns it from long ones at once, with no reference model.
#   kubetune run examples/tasks/orpo.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: orpo}
spec:
  task: dpo
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: data/brief.jsonl}]
    validationFraction: 0.25
  training: {preferenceLoss: orpo, epochs: 4, batchSize: 3, beta: 0.1}
  evaluation: {beforeTraining: true, samples: 1, maxNewTokens: 24}
