# AdaLoRA: starts every layer at rank 12, and prunes to a mean of 8.
#   kubetune run examples/methods/adalora.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: adalora}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  adapter: {type: adalora, rank: 8, adaloraInitialRank: 12}
  training: {learningRate: 1e-3}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
