//! Turns the kubelet's calls into events, and the agent's answers into replies.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gpu_dra_agent::{Event, PrepareError, Prepared, decode_handle};
use gpu_dra_crds::ClaimInfo;
use gpu_dra_kubelet::{Claim, Device, DeviceHealth, Driver, Plugin};
use gpu_dra_v1::{Health, Healths};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep};
use tracing::{error, info, warn};

use super::Events;
use super::metrics::Metrics;
use crate::host::cdi_id;

const REBIND_PAUSE: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(20);
const STOPPING: &str = "gpu-dra-agent is stopping; the kubelet will try again";

type Answer = Result<Vec<Prepared>, PrepareError>;

#[derive(Clone)]
pub struct Calls {
    events: Events,
    metrics: Metrics,
    open: Arc<Mutex<Open>>,
    health: watch::Sender<Vec<DeviceHealth>>,
}

#[derive(Default)]
struct Open {
    count: u64,
    replies: BTreeMap<u64, oneshot::Sender<Answer>>,
}

impl Calls {
    pub fn new(events: Events, metrics: Metrics) -> Self {
        Self { events, metrics, open: Arc::default(), health: watch::Sender::default() }
    }

    pub async fn serve(self, plugin: Plugin) {
        loop {
            let error = plugin.serve(self.clone()).await;
            error!("{error}; check --kubelet-root, and that it is mounted writable");
            sleep(REBIND_PAUSE).await;
        }
    }

    pub fn answer(&self, call: u64, result: Answer) {
        if let Some(reply) = self.open.lock().replies.remove(&call) {
            // The kubelet may have given up.
            let _ = reply.send(result);
        }
    }

    pub fn set_health(&self, devices: Healths) {
        let for_kubelet = |((pool, name), health)| {
            let (is_healthy, message) = match health {
                Health::Healthy => (Some(true), String::new()),
                Health::Unknown(cause) => (None, cause),
                Health::Unhealthy(cause) => (Some(false), cause),
            };
            DeviceHealth { pool, name, is_healthy, message }
        };
        let devices: Vec<_> = devices.into_iter().map(for_kubelet).collect();
        if *self.health.borrow() != devices {
            self.health.send_replace(devices);
        }
    }

    /// Waits until no call is open and the last reply has had a moment to leave.
    pub async fn drain(&self, limit: Duration) {
        let deadline = Instant::now() + limit;
        while !self.open.lock().replies.is_empty() && Instant::now() < deadline {
            sleep(DRAIN_POLL).await;
        }
        sleep(DRAIN_POLL).await;
    }

    async fn ask(&self, claim: ClaimInfo, handle: &str) -> anyhow::Result<Vec<Prepared>> {
        let handle = decode_handle(handle)?;
        let (reply, answer) = oneshot::channel();
        let call = {
            let mut open = self.open.lock();
            open.count += 1;
            let call = open.count;
            open.replies.insert(call, reply);
            call
        };
        self.events.send(Event::Prepare { call, claim, handle }).ok().context(STOPPING)?;
        Ok(answer.await.context(STOPPING)??)
    }
}

impl Driver for Calls {
    async fn prepare(&self, claim: Claim) -> anyhow::Result<Vec<Device>> {
        let Claim { namespace, name, uid, handle } = claim;
        let claim =
            ClaimInfo { name: name.clone(), namespace: namespace.clone(), uid: uid.clone() };
        let started = Instant::now();
        let result = self.ask(claim, &handle).await;
        let took = started.elapsed();
        match &result {
            Ok(_) => {
                self.metrics.prepared(took);
                info!(namespace, name, uid, ?took, "prepared");
            }
            Err(error) => {
                self.metrics.prepare_failed();
                warn!(namespace, name, uid, error = error.to_string(), "cannot prepare");
            }
        }
        let named = |Prepared { spec, request, pool, name }| Device {
            cdi_id: cdi_id(&spec, Some(&name)),
            pool,
            name,
            request,
        };
        let devices: Vec<_> = result?.into_iter().map(named).collect();
        Ok(if devices.is_empty() { vec![cdi_id(&uid, None).into()] } else { devices })
    }

    /// Never fails: the pod could not finish terminating, and the devices go with the claim anyway.
    async fn unprepare(&self, Claim { namespace, name, uid, .. }: Claim) -> anyhow::Result<()> {
        info!(namespace, name, uid, "unprepared");
        let _ = self.events.send(Event::Unprepare { uid });
        Ok(())
    }

    fn health(&self) -> watch::Receiver<Vec<DeviceHealth>> {
        self.health.subscribe()
    }
}
