apiVersion: v2
name: kubetune
description: An operator that fine-tunes language models, with the same result whatever interrupts the job
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
