apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-dra-controller-reminders
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [resourceclaims]
  matchConditions:
    - name: is-controller
      expression: request.userInfo.username == "system:serviceaccount:gpu-dra:gpu-dra-controller"
  variables:
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.before.all(key, key in variables.after) &&
        variables.after.all(key, key == "gpu.resource.nvidia.com/reminders" ||
          key in variables.before && variables.before[key] == variables.after[key])
      reason: Forbidden
      message: the controller may only change a claim's annotation gpu.resource.nvidia.com/reminders
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-dra-controller-reminders
spec:
  policyName: gpu-dra-controller-reminders
  validationActions: [Deny]
