# Teaches a model to prefer short answers, from single replies that are labelled true or false.
#   kubetune run examples/tasks/kto.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: kto}
spec:
  task: kto
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: data/brief-labelled.jsonl}]
    validationFraction: 0.25
  training: {epochs: 4, batchSize: 6, beta: 0.1}
  evaluation: {beforeTraining: true, samples: 1, maxNewTokens: 24}
