# Point this at your copy of the repository, and name the images that you pushed.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: kubetune, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/kubetune.git
    targetRevision: main
    path: charts/kubetune
    helm:
      valuesObject:
        operator: {image: "registry.example.com/kubetune-operator:0.1.0"}
        trainer: {image: "registry.example.com/kubetune-trainer:0.1.0"}
  destination: {server: "https://kubernetes.default.svc", namespace: kubetune}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
