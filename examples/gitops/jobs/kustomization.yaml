# The folder that Flux or Argo CD keeps applied. To train another model, add a file here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: training
resources: [namespace.yaml, gsm8k.yaml]
