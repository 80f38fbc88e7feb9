# MoRA: one square matrix to a layer, with as many parameters as a LoRA of rank 8.
#   kubetune run examples/methods/mora.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: mora}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  adapter: {type: mora, rank: 8}
  training: {learningRate: 3e-4}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
