# Gives the mark before each final answer a token of its own, and trains its row.
#   kubetune run examples/methods/new-tokens.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: new-tokens}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, extraTokens: ["\n#### "]}
  adapter: {type: lora}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
