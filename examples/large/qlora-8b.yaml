# QLoRA on an 8B model, on one GPU of 24 GiB.
#   kubetune plan examples/large/qlora-8b.yaml --gpu-memory 24
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: qlora-8b}
spec:
  model: {name: Qwen/Qwen3-8B, quantization: nf4}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    validation: [{dataset: openai/gsm8k, subset: main, split: test}]
    columns: {prompt: question, completion: answer}
  training: {batchSize: 32}
  cluster: {nodes: 1, gpusPerNode: 1}
