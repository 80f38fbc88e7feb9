apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: kubetune-jobs, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: kubetune}
  path: examples/gitops/jobs
  prune: true
  interval: 10m
  # Ready means that every job has succeeded. A run outlasts the timeout, after which Flux looks again. So a new
  # commit is not held up, and neither is the first one for long if it comes before the CRD.
  wait: true
  timeout: 1m
  retryInterval: 1m
