# QLoRA on a mixture of 128 experts, on one GPU of 48 GB. The experts are packed, and each has an adapter.
#   kubetune plan examples/large/qwen3-30b-a3b.yaml --gpu-memory 44
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: qwen3-30b-a3b}
spec:
  model: {name: Qwen/Qwen3-30B-A3B, quantization: nf4}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    validation: [{dataset: openai/gsm8k, subset: main, split: test}]
    columns: {prompt: question, completion: answer}
  training: {batchSize: 32}
  cluster: {nodes: 1, gpusPerNode: 1, storage: {size: 200Gi}}
