# LoRA+: B learns four times as fast as A.
#   kubetune run examples/methods/lora-plus.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: lora-plus}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  adapter: {loraPlusRatio: 4}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
