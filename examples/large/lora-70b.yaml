# LoRA on a 70B model, on 2 nodes of 8 GPUs of 80 GiB. Each node holds one copy of the model, split eight ways.
# The model is gated: first run `kubectl create secret generic hub --from-literal=token=...`.
#   kubetune plan examples/large/lora-70b.yaml --gpu-memory 80
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: lora-70b}
spec:
  model: {name: meta-llama/Llama-3.3-70B-Instruct}
  data:
    train: [{dataset: HuggingFaceH4/ultrachat_200k, split: train_sft}]
    maxLength: 4096
  training: {batchSize: 128, learningRate: 1e-4}
  cluster:
    nodes: 2
    gpusPerNode: 8
    storage: {size: 400Gi}
    env:
      - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hub, key: token}}}
