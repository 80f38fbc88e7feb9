# Sorts support tickets into three classes with an encoder.
#   kubetune run examples/tasks/classify.yaml
apiVersion: kubetune.io/v1alpha1
kind: FineTuneJob
metadata: {name: classify}
spec:
  task: classify
  model: {name: distilbert/distilbert-base-uncased}
  data:
    train: [{path: data/tickets.csv}]
    validationFraction: 0.2
  training: {epochs: 10, batchSize: 8, learningRate: 1e-3, classWeights: balanced}
  evaluation: {earlyStopping: {patience: 3}}
