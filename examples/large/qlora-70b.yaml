# QLoRA on a 70B model, on one node of 2 GPUs of 48 GB. FSDP splits the packed weights between them.
# The model is gated: first run `kubectl create secret generic hub --from-literal=token=...`.
#   kubetune plan examples/large/qlora-70b.yaml --gpu-memory 44
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: qlora-70b}
spec:
  model: {name: meta-llama/Llama-3.3-70B-Instruct, quantization: nf4}
  data:
    train: [{dataset: HuggingFaceH4/ultrachat_200k, split: train_sft, maxRows: 20000}]
    maxLength: 2048
  training: {batchSize: 32, learningRate: 1e-4}
  cluster:
    nodes: 1
    gpusPerNode: 2
    storage: {size: 400Gi}
    env:
      - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}
