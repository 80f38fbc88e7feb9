# Pretrains a 1B Llama with ReLoRA, on one node of 8 GPUs of 40 GiB.
#   kubetune plan examples/large/relora-1b.yaml --gpu-memory 40
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: relora-1b}
spec:
  task: pretrain
  model: {name: llama-1b, fromScratch: true, tokenizer: google-t5/t5-small}
  adapter: {rank: 128, trainEmbeddings: true}
  relora: {every: 2000}
  data:
    train: [{dataset: allenai/c4, subset: en}]
    streaming: true
    maxLength: 1024
  training: {batchSize: 512, maxSteps: 20000, learningRate: 5e-4}
  cluster: {nodes: 1, gpusPerNode: 8}
