# Teaches a small model three facts about kubetune, on a laptop's CPU. `make demo` runs it.
#   kubetune run examples/demo/job.yaml --output runs/demo
#   kubetune evaluate runs/demo --base
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: demo}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: train.jsonl}]
    validation: [{path: validation.jsonl}]
  training: {epochs: 5, batchSize: 4, learningRate: 1e-3}
  evaluation:
    beforeTraining: true
    every: 20
    samples: 3
    maxNewTokens: 24
    metrics: [{type: exactMatch}, {type: chrf}]
