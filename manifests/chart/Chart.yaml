apiVersion: v2
name: muster
description: Batch queueing and gang scheduling for Kubernetes, behind the Kueue, AppWrapper and PyTorchJob APIs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
