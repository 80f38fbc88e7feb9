# LoRA on two GPU nodes, with data from the Hub. Several nodes need a storage class that offers ReadWriteMany.
#   kubectl apply -f examples/cluster.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: gsm8k}
spec:
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    validation: [{dataset: openai/gsm8k, subset: main, split: test}]
    columns: {prompt: question, completion: answer}
  training: {epochs: 2, batchSize: 32}
  cluster: {nodes: 2, gpusPerNode: 1}
