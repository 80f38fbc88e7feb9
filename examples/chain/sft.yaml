# The first of two jobs. It teaches short answers, and passes its model on only if half the held-out ones are right.
#   kubetune run examples/chain/sft.yaml && kubetune run examples/chain/dpo.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: brief-sft}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{path: ../tasks/data/brief.jsonl}]
    columns: {prompt: prompt, completion: chosen}
    validationFraction: 0.25
  training: {epochs: 3, batchSize: 3, learningRate: 1e-3}
  evaluation:
    metrics: [{type: exactMatch}]
    maxNewTokens: 16
    require: [{metric: exactMatch, atLeast: 0.5}]
