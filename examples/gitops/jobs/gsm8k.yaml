apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: gsm8k}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
