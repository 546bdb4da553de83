//! The long run: the simulation's schedules, then real pods while real daemons are killed.

mod chaos;
mod judge;
mod lifetime;

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use futures::{StreamExt, TryStreamExt, stream};
use gpu_dra_e2e::{Site, Version, World};
use indicatif::{ProgressBar, ProgressStyle};
use nvml_sim::{Spec, models};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::chaos::Chaos;
use crate::judge::Judge;

/// For one step of one pod, which may have to wait for room and for several daemons.
const PATIENCE: Duration = Duration::from_secs(300);

/// Runs the deterministic simulation, then pods on a real cluster under random `kill -9`.
#[derive(Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Options {
    /// Schedules of the simulation.
    #[arg(long, default_value_t = 100_000)]
    schedules: u64,
    /// Pods to create, run and delete. Any at all need root.
    #[arg(long, default_value_t = 1000)]
    lifetimes: u64,
    /// How many pods exist at a time.
    #[arg(long, default_value_t = 24, value_parser = clap::value_parser!(u8).range(1..))]
    at_once: u8,
    /// Chooses the pods and the kills. By default it comes from the clock.
    #[arg(long)]
    seed: Option<u64>,
    /// Use Kubernetes 1.34 in controller mode, and not classic DRA.
    #[arg(long)]
    v1: bool,
    /// Use a debug build, for a trial run.
    #[arg(long)]
    debug: bool,
}

fn main() -> Result<()> {
    dev_cluster::run_helper_if_asked();
    let options = Options::parse();
    let seed = options.seed.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    println!("Seed {seed}");
    if options.lifetimes > 0 {
        dev_cluster::check_kubelets_can_run().context("only --lifetimes=0 can run here")?;
    }
    if options.schedules > 0 {
        let mut simulation = Command::new(std::env::current_exe()?.with_file_name("simulation"));
        simulation.arg(options.schedules.to_string()).args(options.v1.then_some("--v1"));
        let status = simulation.status().context("cannot run the simulation")?;
        ensure!(status.success(), "the simulation ended with {status}");
    }
    if options.lifetimes > 0 {
        tokio::runtime::Runtime::new()?.block_on(on_a_cluster(&options, seed))?;
    }
    Ok(())
}

async fn on_a_cluster(options: &Options, seed: u64) -> Result<()> {
    let site = Arc::new(if options.v1 {
        Site::start_stock(2).await?
    } else {
        Site::start(Version::V1_30, 2).await?
    });
    let world = World::new(site.clone()).await?.without_proxies().with_patience(PATIENCE);
    let result = soak(&world, options, StdRng::seed_from_u64(seed)).await;
    let report = if result.is_err() { world.post_mortem("soak").await } else { String::new() };
    site.cluster.stop().await?;
    result.or_else(|error| bail!("with seed {seed}: {error:#}\n{report}"))
}

async fn soak(world: &World, options: &Options, mut rng: StdRng) -> Result<()> {
    // Slightly less than the pods ask for on average, so that freed slices are given again at once.
    let mig_gpus = usize::from(options.at_once).div_ceil(10).min(8);
    let hardware = Spec::new().mig_gpus(mig_gpus, models::A100_SXM4_80GB).gpus(1, models::T4);
    let controller = world.new_controller().await?;
    chaos::start_in_its_pod(&controller).await?;
    tokio::try_join!(world.start_agent("n1", &hardware), world.start_agent("n2", &hardware))?;

    let (judge, chaos) = (Judge::default(), Chaos::new(world, controller, rng.random()));
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} pods, {eta} left")?;
    let progress = ProgressBar::new(options.lifetimes).with_style(style);
    let started = Instant::now();
    let plans = (0..options.lifetimes).map(|number| lifetime::Plan::draw(number, &mut rng));
    let lifetimes = async {
        let live = async |plan: lifetime::Plan| {
            plan.live(world, &judge).await?;
            progress.inc(1);
            anyhow::Ok(())
        };
        stream::iter(plans)
            .map(Ok)
            .try_for_each_concurrent(usize::from(options.at_once), live)
            .await?;
        chaos.calm();
        Ok(())
    };
    tokio::select! {
        result = async { tokio::try_join!(lifetimes, chaos.run()) } => drop(result?),
        result = judge.patrol(world) => result?,
    }
    progress.finish_and_clear();
    world.leave_nothing().await?;
    world.finish().await?;
    println!(
        "{} pod lifetimes in {} s, under {chaos}.",
        options.lifetimes,
        started.elapsed().as_secs()
    );
    println!("No device was given twice or lost by a running container, and nothing is left.");
    Ok(())
}
