# Two pods written as for a device plugin. The scheduler makes their claims, and the slice is cut on demand.
# It needs the feature gate DRAExtendedResource.
apiVersion: v1
kind: Pod
metadata:
  name: transcode
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: summarize
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      limits: {nvidia.com/mig-1g.10gb: 1}
