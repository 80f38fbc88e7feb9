"""The trainer. It knows nothing of Kubernetes."""
