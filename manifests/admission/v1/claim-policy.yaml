apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-agent-claims
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims/status]
  matchConditions:
    - name: is-agent
      expression: request.userInfo.username == "system:serviceaccount:gpu-dra:gpu-dra-agent"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    # The name of the node's pool. A name that would be too long ends in a digest, which CEL cannot check.
    - name: isLong
      expression: variables.node.size() > 238
    - name: pool
      expression: '"gpu.nvidia.com/" + (variables.isLong ? "long/" + variables.node.substring(0, 200) : variables.node)'
    # The reports that are not its own. The API server itself refuses one of a device that the claim does not hold.
    - name: before
      expression: >-
        oldObject.?status.?devices.orValue([]).filter(d, d.driver != "gpu.nvidia.com" ||
        !(d.pool in [variables.pool, variables.node] || variables.isLong && d.pool.startsWith(variables.pool)))
    - name: after
      expression: >-
        object.?status.?devices.orValue([]).filter(d, d.driver != "gpu.nvidia.com" ||
        !(d.pool in [variables.pool, variables.node] || variables.isLong && d.pool.startsWith(variables.pool)))
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: this token of gpu-dra-agent names no node; run the agent in a pod, or bind its token to its Node
    - expression: >-
        object.?status.?allocation == oldObject.?status.?allocation &&
        object.?status.?reservedFor == oldObject.?status.?reservedFor
      reason: Forbidden
      message: an agent may change nothing of a ResourceClaim but status.devices
    - expression: variables.after.size() == variables.before.size() && variables.after.all(d, d in variables.before)
      reason: Forbidden
      messageExpression: '"the agent of node " + variables.node + " may report only devices of gpu.nvidia.com in its own pool"'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-agent-claims
spec:
  policyName: gpu-dra-agent-claims
  validationActions: [Deny]
