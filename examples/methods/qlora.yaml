# QLoRA: a 4-bit base and an 8-bit optimizer. It needs the quantization extra.
#   kubetune run examples/methods/qlora.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: qlora}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, quantization: nf4}
  training: {optimizer: adamw8bit}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
