# Full fine-tuning, with the embeddings left as they are.
#   kubetune run examples/methods/full.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: full}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, freeze: [embed_tokens]}
  adapter: {type: none}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
