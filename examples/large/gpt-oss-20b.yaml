# QLoRA on gpt-oss as it is published, on one GPU of 24 GiB. Its MXFP4 experts are unpacked, and packed again in NF4.
# With 40 GiB, int8 keeps them much closer to the published values. The export is in bfloat16.
#   kubetune plan examples/large/gpt-oss-20b.yaml --gpu-memory 24
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: gpt-oss-20b}
spec:
  model: {name: openai/gpt-oss-20b, quantization: nf4}
  adapter: {rank: 4, alpha: 8}   # for each of a block's 32 experts
  data:
    train: [{dataset: openai/gsm8k, subset: main}]
    validation: [{dataset: openai/gsm8k, subset: main, split: test}]
    columns: {prompt: question, completion: answer}
    maxLength: 1024
  training: {batchSize: 32}
  cluster: {nodes: 1, gpusPerNode: 1}
