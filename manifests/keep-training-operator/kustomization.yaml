# muster beside Kubeflow's training operator, which goes on running PyTorchJobs and keeps its CRD.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - patch: |
      $patch: delete
      apiVersion: apiextensions.k8s.io/v1
      kind: CustomResourceDefinition
      metadata: {name: pytorchjobs.kubeflow.org}
  - target: {kind: Deployment, name: muster}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --pytorch-reconciler=false}
