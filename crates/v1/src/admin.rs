//! Requests with `adminAccess`. They get to see GPUs, and take nothing.

use k8s_openapi::api::resource::v1::DeviceRequest;

use crate::names::GPU_CLASS;

/// Whether a request asks to watch whatever the node has. The scheduler's answer lacks the GPUs that
/// are in MIG mode or out of service, which a monitor wants to see too.
pub fn watches_every_gpu(request: &DeviceRequest) -> bool {
    request.exactly.as_ref().is_some_and(|it| {
        it.admin_access == Some(true)
            && it.allocation_mode.as_deref() == Some("All")
            && it.device_class_name == GPU_CLASS
            && it.selectors.as_ref().is_none_or(Vec::is_empty)
    })
}
