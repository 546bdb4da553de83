//! `gpu-dra-agent inspect`: the agent's first look at the node, with every other step left undone.

use std::fmt::Write as _;
use std::io::{self, Write as _};

use anyhow::anyhow;
use gpu_dra_agent::{Agent, Event, GpuResult, Now, Scan, Stored};
use gpu_dra_crds::{AllocatableGpu, NodeAllocationStateStatus};
use serde_json::{Value, json};

use crate::host::{Installation, scan_all};
use crate::options::{Format, Options};

pub fn run(options: &Options, format: Format) -> anyhow::Result<()> {
    let installation = options.load_driver().map_err(|failure| anyhow!(failure.message))?;
    let status = look(options, &installation, scan_all(&installation, options.nvml_timeout()))?;
    let output = match format {
        Format::Text => text(&installation, &status)?,
        Format::Json => format!("{:#}\n", json(&installation, &status)),
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// The status that an agent would publish first.
pub fn look(
    options: &Options,
    installation: &Installation,
    scans: Vec<gpu_dra_nvml::Result<Scan>>,
) -> anyhow::Result<NodeAllocationStateStatus> {
    let config = options.config("")?;
    let now = Now { wall: jiff::Timestamp::now(), ..Now::default() };
    let mut agent = Agent::new(config, Stored { checkpoint: options.store().peek(), damage: None });
    agent.observe(Event::SpecsListed(options.specs().list()), now);
    agent.observe(Event::DriverLoaded(Ok(installation.driver.clone())), now);
    // A new agent's first step on each GPU is a scan.
    agent.decide(now);
    for (index, scan) in (0..).zip(scans) {
        let result = scan.map(|scan| GpuResult::Scanned(Box::new(scan)));
        agent.observe(Event::GpuDone { index, result }, now);
    }
    Ok(agent.status(now))
}

fn problem(status: &NodeAllocationStateStatus) -> Option<&str> {
    status.condition("GpusHealthy").filter(|it| it.status != "True").map(|it| &*it.message)
}

pub fn json(installation: &Installation, status: &NodeAllocationStateStatus) -> Value {
    let profiles = status.allocatable_devices.iter().filter_map(|it| it.mig.as_ref());
    json!({
        "version": 1,
        "library": installation.nvml_file.to_string_lossy(),
        "driverVersion": installation.driver.version,
        "cudaDriverVersion": installation.driver.cuda_version,
        "gpus": status.gpus().collect::<Vec<_>>(),
        "profiles": profiles.collect::<Vec<_>>(),
        "problem": problem(status),
    })
}

fn text(
    installation: &Installation,
    status: &NodeAllocationStateStatus,
) -> Result<String, std::fmt::Error> {
    let (driver, file) = (&installation.driver, installation.nvml_file.display());
    let mut out = format!("Driver {}, CUDA {}, from {file}\n", driver.version, driver.cuda_version);
    let mut products = Vec::new();
    for gpu in status.gpus() {
        let AllocatableGpu { index, product_name, uuid, memory_bytes, .. } = gpu;
        let mode = match (gpu.mig_enabled, gpu.mig_capable) {
            (true, _) => "MIG on",
            (false, Some(true)) => "MIG off",
            (false, _) => "no MIG",
        };
        writeln!(out, "\nGPU {index}: {product_name}, {} MiB, {mode}, {uuid}", memory_bytes >> 20)?;
        for it in &gpu.instances {
            let (start, size, state) = (it.placement.start, it.placement.size, it.state);
            let notes = [&it.uuid, &it.claim_uid, &it.message].into_iter().flatten();
            let notes: String = notes.map(|note| format!(", {note}")).collect();
            writeln!(out, "  {} at {start}:{size}, {state:?}{notes}", it.profile)?;
        }
        if !products.contains(&product_name) && status.profiles_of(product_name).next().is_some() {
            products.push(product_name);
        }
    }
    for product in products {
        writeln!(out, "\nProfiles of the {product}:")?;
        for it in status.profiles_of(product) {
            let starts: Vec<_> = it.placements.iter().map(|at| at.start.to_string()).collect();
            let (memory, most) =
                (it.memory_bytes.unwrap_or(0) >> 20, it.max_instances.unwrap_or(0));
            let (profile, starts) = (&it.profile, starts.join(" "));
            writeln!(out, "  {profile:<16}{memory:>7} MiB  at most {most}  starts at {starts}")?;
        }
    }
    problem(status).map_or(Ok(()), |problem| writeln!(out, "\nUnavailable: {problem}"))?;
    Ok(out)
}
