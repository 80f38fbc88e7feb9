# DoRA: LoRA turns each row, and a magnitude sets its length.
#   kubetune run examples/methods/dora.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: dora}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  adapter: {type: dora}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
