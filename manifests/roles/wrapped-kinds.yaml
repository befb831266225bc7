# The kinds that an AppWrapper can hold. For another, write a role like this one.
# The only patch gives a component back its label and owner, after someone has replaced it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-wrapped-kinds
  labels: {muster.dev/aggregate-to-controller: "true"}
rules:
  - apiGroups: [""]
    resources: [configmaps, pods, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [kubeflow.org]
    resources: [mpijobs, pytorchjobs, tfjobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [ray.io]
    resources: [rayclusters, rayjobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [scheduling.sigs.k8s.io, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [get, list, watch, create, patch, delete]
