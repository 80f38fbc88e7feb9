# LoRA on every linear layer but the head.
#   kubetune run examples/methods/lora.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: lora}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  adapter: {type: lora, rank: 16, alpha: 32}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
