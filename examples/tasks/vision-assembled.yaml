# Joins an image encoder to a language model with a new projector, and trains that and an adapter.
#   kubetune run examples/tasks/vision-assembled.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: vision-assembled}
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    visionEncoder: facebook/dinov2-small
    imageProcessor: {size: {shortest_edge: 56}, crop_size: {height: 56, width: 56}}
  data:
    train: [{path: data/shapes/train.jsonl}]
    test: [{path: data/shapes/test.jsonl}]
  training: {epochs: 25, batchSize: 6, learningRate: 1e-3}
  evaluation: {samples: 3, maxNewTokens: 8}
