//! The stream from which the kubelet takes the health of a pod's devices.

use std::future::{Ready, ready};
use std::time::{Duration, SystemTime};

use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;
use tonic::server::ServerStreamingService;
use tonic::{Request, Response, Status};

use crate::wire;

/// The kubelet takes a device for unknown 30 s after it last heard of it.
const REPEAT_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceHealth {
    pub pool: String,
    pub name: String,
    /// `None` if that is not known.
    pub is_healthy: Option<bool>,
    pub message: String,
}

pub(crate) struct HealthService(pub watch::Receiver<Vec<DeviceHealth>>);

impl ServerStreamingService<()> for HealthService {
    type Response = wire::HealthReport;
    type ResponseStream = BoxStream<'static, Result<wire::HealthReport, Status>>;
    type Future = Ready<Result<Response<Self::ResponseStream>, Status>>;

    fn call(&mut self, _: Request<()>) -> Self::Future {
        let mut devices = self.0.clone();
        devices.mark_changed();
        let reports = stream::unfold(devices, |mut devices| async {
            if let Ok(Err(_closed)) = tokio::time::timeout(REPEAT_PERIOD, devices.changed()).await {
                return None;
            }
            let report = report(&devices.borrow_and_update());
            Some((Ok(report), devices))
        });
        ready(Ok(Response::new(reports.boxed())))
    }
}

fn report(devices: &[DeviceHealth]) -> wire::HealthReport {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let device = |DeviceHealth { pool, name, is_healthy, message }| wire::DeviceHealth {
        device: Some(wire::DeviceId { pool, name }),
        health: match is_healthy {
            None => 0,
            Some(true) => 1,
            Some(false) => 2,
        },
        unix_seconds: now.as_secs().cast_signed(),
        message,
    };
    wire::HealthReport { devices: devices.iter().cloned().map(device).collect() }
}
