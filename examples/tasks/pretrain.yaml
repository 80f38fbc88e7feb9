# Pretrains a very small Llama with BiPE positions on this manual, and measures it past its trained length.
#   kubetune run examples/tasks/pretrain.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: pretrain}
spec:
  task: pretrain
  model:
    name: llama-250m
    fromScratch: true
    tokenizer: HuggingFaceTB/SmolLM2-135M
    config: {num_hidden_layers: 2, hidden_size: 128, intermediate_size: 384}
    positions: bipe-alibi
  data:
    train: [{path: ../../docs/*.md}]
    maxLength: 128
    validationFraction: 0.1
  training: {epochs: 3, batchSize: 8, learningRate: 3e-3}
  evaluation: {lengths: [256, 512]}
