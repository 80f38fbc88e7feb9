apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: kubetune-jobs, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/kubetune.git
    targetRevision: main
    path: examples/gitops/jobs
  destination: {server: "https://kubernetes.default.svc", namespace: training}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    retry: {limit: 10} # The first sync may come before the CRD.
