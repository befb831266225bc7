{{- /* Templates, because Helm never upgrades what is in a chart's crds folder. */}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if or $.Values.pytorchReconciler (ne $crd.spec.names.kind "PyTorchJob") }}
{{- $_ := set $crd.metadata.annotations "helm.sh/resource-policy" "keep" }}
{{- with $crd.spec.conversion.webhook }}
{{- $_ := set .clientConfig.service "namespace" $.Release.Namespace }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
