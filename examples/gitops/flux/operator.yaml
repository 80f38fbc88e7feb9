# Point this at your copy of the repository, and name the images that you pushed.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: kubetune, namespace: flux-system}
spec:
  url: https://git.example.com/platform/kubetune.git
  ref: {branch: main}
  interval: 1m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: kubetune, namespace: flux-system}
spec:
  interval: 10m
  releaseName: kubetune
  targetNamespace: kubetune
  install: {createNamespace: true}
  chart:
    spec:
      chart: charts/kubetune
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: kubetune}
  values:
    operator: {image: "registry.example.com/kubetune-operator:0.1.0"}
    trainer: {image: "registry.example.com/kubetune-trainer:0.1.0"}
