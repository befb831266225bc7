# What an AppWrapper can hold besides the kinds in job-kinds.yaml. For another, write a role like this one.
# The only patch gives a component back its label and owner, after someone has replaced it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: muster-wrapped-kinds
  labels: {muster.dev/aggregate-to-controller: "true"}
rules:
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [scheduling.sigs.k8s.io, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [get, list, watch, create, patch, delete]
