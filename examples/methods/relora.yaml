# ReLoRA: merges the adapter into the base every 100 steps, and starts it again.
#   kubetune run examples/methods/relora.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: relora}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  relora: {every: 100}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
