apiVersion: v1
kind: Service
metadata:
  name: muster-webhook
  namespace: {{ .Release.Namespace }}
spec:
  selector: {app.kubernetes.io/name: muster}
  ports:
    - {name: webhook, port: 9443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: muster
webhooks:
  - name: appwrappers.muster.dev
    clientConfig:
      service:
        name: muster-webhook
        namespace: {{ .Release.Namespace }}
        port: 9443
        path: /admit
    rules:
      - apiGroups: [workload.codeflare.dev]
        apiVersions: ["*"]
        resources: [appwrappers]
        operations: [CREATE, UPDATE]
        scope: "*"
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: muster
webhooks:
  - name: queues.muster.dev
    clientConfig:
      service:
        name: muster-webhook
        namespace: {{ .Release.Namespace }}
        port: 9443
        path: /admit
    rules:
      - apiGroups: [kueue.x-k8s.io]
        apiVersions: [v1beta1, v1beta2]
        resources: [admissionchecks, clusterqueues, cohorts, localqueues, multikueueclusters, multikueueconfigs, provisioningrequestconfigs, resourceflavors, topologies, workloads]
        operations: [CREATE, UPDATE]
        scope: "*"
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
