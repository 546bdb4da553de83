# A monitor that sees every GPU of its node, and takes none.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-monitoring
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: every-gpu
  namespace: gpu-monitoring
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
            adminAccess: true
---
apiVersion: v1
kind: Pod
metadata:
  name: exporter
  namespace: gpu-monitoring
spec:
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: every-gpu}
  containers:
    - name: main
      image: ubuntu:22.04
      command: [bash, -c, "nvidia-smi -L; sleep infinity"]
      resources:
        claims: [{name: gpus}]
