# Asymmetric LoRA: only B trains, under a frozen orthonormal A.
#   kubetune run examples/methods/asymmetric.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: asymmetric}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  adapter: {type: asymmetric, rank: 32}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
