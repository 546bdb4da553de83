//! Which DRA API a cluster serves.

use kube::Client;

/// A DRA API that gpu-dra speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraApi {
    /// Kubernetes 1.27 to 1.30, where the controller allocates.
    Classic,
    /// Kubernetes 1.34 and later, where the controller or the scheduler allocates.
    V1,
}

impl DraApi {
    /// What to say on a cluster that serves neither.
    pub const NEITHER: &str = "the API server serves neither resource.k8s.io/v1 nor \
        resource.k8s.io/v1alpha2; gpu-dra needs Kubernetes 1.34 or later, or 1.27 to 1.30 with \
        --feature-gates=DynamicResourceAllocation=true and \
        --runtime-config=resource.k8s.io/v1alpha2=true";

    pub const fn api_version(self) -> &'static str {
        match self {
            Self::Classic => "resource.k8s.io/v1alpha2",
            Self::V1 => "resource.k8s.io/v1",
        }
    }

    /// `None` if the server serves neither.
    pub async fn discover(client: &Client) -> kube::Result<Option<Self>> {
        for api in [Self::V1, Self::Classic] {
            match client.list_api_group_resources(api.api_version()).await {
                Ok(_) => return Ok(Some(api)),
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}
