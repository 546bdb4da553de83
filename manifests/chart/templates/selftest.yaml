{{- with (.Values.selftest).node }}
apiVersion: v1
kind: Pod
metadata: {{- include "gpu-dra.metadata" (dict "root" $ "name" "gpu-dra-selftest") | nindent 2 }}
spec:
  nodeName: {{ quote . }}
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  # Time to put a GPU back, if the pod is deleted during the test.
  terminationGracePeriodSeconds: 120
  tolerations: [{operator: Exists}]
  imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
  {{- include "gpu-dra.node.pod" $ | nindent 2 }}
  containers:
    - name: selftest
      command: [gpu-dra-agent]
      args: {{ concat ($.Values.kubeletPlugin.extraArgs | default list) (list "selftest") ($.Values.selftest.args | default list) | toJson }}
      {{- include "gpu-dra.image" $ | nindent 6 }}
      env:
      {{- include "gpu-dra.node.container" $ | indent 6 }}
{{- end }}
