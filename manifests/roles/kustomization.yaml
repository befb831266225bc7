apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - controller.yaml
  - job-kinds.yaml
  - kept-logs.yaml
  - metrics.yaml
  - people.yaml
  - wrapped-kinds.yaml
