apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-agent-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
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
    # An update cannot change the driver, the node or the pool's name.
    - name: spec
      expression: 'request.operation == "CREATE" ? object.spec : oldObject.spec'
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: this token of gpu-dra-agent names no node; run the agent in a pod, or bind its token to its Node
    # The pool counts too: a higher generation under its name would hide another node's slices.
    # The node's own name is the pool's former one.
    - expression: >-
        variables.node == "" || variables.spec.driver == "gpu.nvidia.com" &&
        variables.spec.?nodeName.orValue("") == variables.node &&
        (variables.spec.pool.name in [variables.pool, variables.node] ||
        variables.isLong && variables.spec.pool.name.startsWith(variables.pool))
      reason: Forbidden
      messageExpression: '"the agent of node " + variables.node + " may write only ResourceSlices of gpu.nvidia.com whose node and pool are its own"'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-agent-slices
spec:
  policyName: gpu-dra-agent-slices
  validationActions: [Deny]
