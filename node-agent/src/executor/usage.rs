//! Exports the usage of each claimed device with its pods, which NVIDIA's exporter cannot tell.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpu_dra_agent::ClaimedDevice;
use gpu_dra_nvml::Gpu;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use tokio::time::{Instant, sleep};

use super::api::Api;

/// A claim's pods seldom change once it has some, and each look costs a read.
const PODS_PERIOD: Duration = Duration::from_secs(60);

type Reading = fn(&gpu_dra_nvml::Usage) -> Option<f64>;

const METRICS: [(&str, &str, Reading); 3] = [
    ("device_memory_used_bytes", "Memory in use on a claimed device", |it| {
        Some(it.memory_used_bytes? as f64)
    }),
    ("device_memory_total_bytes", "The memory of a claimed device", |it| {
        Some(it.memory_total_bytes? as f64)
    }),
    ("device_utilization_ratio", "The share of time in which a claimed GPU ran a kernel", |it| {
        Some(f64::from(it.utilization_percent?) / 100.0)
    }),
];

#[derive(Clone, Debug, Default)]
pub struct Usage(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    devices: Vec<ClaimedDevice>,
    /// By the GPU's index, and then by the device's UUID.
    readings: BTreeMap<u32, BTreeMap<String, gpu_dra_nvml::Usage>>,
    /// By the claim's uid, with the time at which they were read.
    pods: BTreeMap<String, (Instant, Vec<String>)>,
}

impl Usage {
    pub fn read(&self, gpu: &Gpu) {
        let readings = gpu.usage();
        self.0.lock().readings.insert(gpu.info().index, readings);
    }

    pub fn set_devices(&self, devices: Vec<ClaimedDevice>) {
        self.0.lock().devices = devices;
    }

    pub async fn follow_pods(self, api: Api, period: Duration) {
        loop {
            let claims: BTreeSet<_> =
                self.0.lock().devices.iter().map(|it| it.claim.clone()).collect();
            self.0.lock().pods.retain(|uid, _| claims.iter().any(|claim| claim.uid == *uid));
            for claim in claims {
                let is_fresh = |(read, _): &(Instant, _)| read.elapsed() < PODS_PERIOD;
                if !self.0.lock().pods.get(&claim.uid).is_some_and(is_fresh) {
                    let pods = api.pods_of(&claim).await;
                    // An API server that does not answer names none, and takes no label away.
                    if !pods.is_empty() {
                        let names = pods.iter().filter_map(|it| Some(it.split_once('/')?.1.into()));
                        self.0.lock().pods.insert(claim.uid, (Instant::now(), names.collect()));
                    }
                }
            }
            sleep(period).await;
        }
    }
}

impl Collector for Usage {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let State { devices, readings, pods } = &*self.0.lock();
        for (name, help, reading) in METRICS {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for ClaimedDevice { claim, uuid, gpu, profile } in devices {
                let Some(value) = readings.get(gpu).and_then(|it| reading(it.get(uuid)?)) else {
                    continue;
                };
                for pod in pods.get(&claim.uid).map_or(&[String::new()][..], |it| &it.1) {
                    let labels = [
                        ("namespace", &claim.namespace),
                        ("pod", pod),
                        ("claim", &claim.name),
                        ("gpu", &gpu.to_string()),
                        ("profile", profile),
                        ("uuid", uuid),
                    ];
                    let labels = labels.map(|(name, value)| (name, plain(value)));
                    ConstGauge::new(value).encode(family.encode_family(&labels)?)?;
                }
            }
        }
        Ok(())
    }
}

/// No valid name has a character that would end a label or a line.
fn plain(value: &str) -> String {
    value.replace(['"', '\\', '\n'], "_")
}
