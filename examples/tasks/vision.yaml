# Teaches a vision-language model to answer with a colour alone, and tests it on a shape that it has not seen.
#   kubetune run examples/tasks/vision.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: vision}
spec:
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    imageProcessor: {do_image_splitting: false}
  data:
    train: [{path: data/shapes/train.jsonl}]
    test: [{path: data/shapes/test.jsonl}]
  training: {epochs: 3, batchSize: 3, learningRate: 1e-3}
  evaluation: {samples: 3, maxNewTokens: 8}
