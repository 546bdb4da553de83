{{- $labels := merge (dict) (.Values.monitoring.labels | default dict) (dict "app.kubernetes.io/part-of" "gpu-dra") }}
{{- if .Values.monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpu-dra
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpu-dra.strings" $labels }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [gpu-dra-controller, gpu-dra-agent]}
  podMetricsEndpoints:
    - port: http
      # A device's usage names the pod that has it, and not the agent's.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpu-dra
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpu-dra.strings" $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-dra-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "gpu-dra.strings" (merge $labels (dict "grafana_dashboard" "1")) }}
data:
  gpu-dra.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
