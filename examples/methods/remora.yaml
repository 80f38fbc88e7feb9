# ReMoRA from random weights, with the embeddings, the head and the norms trained in full.
#   kubetune run examples/methods/remora.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: remora}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, fromScratch: true}
  adapter: {type: mora, rank: 64, trainEmbeddings: true}
  relora: {every: 100}
  training: {learningRate: 1e-3}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    columns: {prompt: question, completion: answer}
    validationFraction: 0.02
