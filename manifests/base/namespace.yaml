apiVersion: v1
kind: Namespace
metadata:
  name: muster-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
