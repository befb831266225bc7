apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: muster-system
resources:
  - ../../crds
  - ../roles
  - namespace.yaml
  - account.yaml
  - controller.yaml
  - history.yaml
  - webhooks.yaml
configMapGenerator:
  - name: muster-config
    files: [config.yaml]
images:
  - name: muster
    newTag: 0.1.0
