//! Moves, preemption and reservations, on the engine alone.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpu_dra_crds::names::MOVABLE_ANNOTATION;
use gpu_dra_engine::Settings;
use planner_bench::packing::{self, MIXES, Mix, SEEDS};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::Bench;
use crate::in_memory::InMemory;
use crate::rig::{MIX, PROFILES};
use crate::table::{Row, Samples, time};

const SMALL: &str = "1g.10gb";
const LARGE: &str = "7g.80gb";

pub fn moves(bench: &Bench) -> Result<Vec<Row>> {
    let row = |mix: &Mix| {
        let requests = bench.size(10_000);
        let (lost, moved) = with_moves(*mix, requests)?;
        let packing::Row { planner, repacking, .. } =
            packing::measure(*mix, SEEDS.start..SEEDS.start + 1, requests);
        let per_request = moved as f64 / requests as f64;
        let measured = format!(
            "{lost:.2}%, with {per_request:.3} moves a request (no moves {planner:.2}%, free repacking {repacking:.2}%)"
        );
        Ok(Row::new(format!("Turned away with all pods movable: {mix}"), measured)
            .target("within 0.5 points of repacking", lost <= repacking + 0.5))
    };
    MIXES[..3].iter().map(row).collect()
}

/// The percentage that is turned away from 64 GPUs, and how many pods moved.
fn with_moves(mix: Mix, requests: usize) -> Result<(f64, usize)> {
    let mut cluster =
        InMemory::new(8, Settings { move_interval: Duration::ZERO, ..Settings::default() })?;
    let (stream, profiles) =
        (packing::stream(mix, 64, SEEDS.start, requests), packing::plain_profiles(mix.model));
    let create = |cluster: &mut InMemory, number: usize| {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "set", "uid": number.to_string(), "controller": true});
        let metadata =
            json!({"annotations": {MOVABLE_ANNOTATION: "true"}, "ownerReferences": [owner]});
        cluster.create_pod(profiles[stream[number].profile].name, json!({"metadata": metadata}))
    };
    // By a pod's name: the number of its request.
    let (mut running, mut admitted, mut moved) = (BTreeMap::<String, usize>::new(), Vec::new(), 0);
    for (number, arrival) in stream.iter().enumerate() {
        cluster.now += Duration::from_millis(100);
        for (name, _) in running.extract_if(.., |_, it| stream[*it].leaves <= arrival.time) {
            cluster.end_pod(&name)?;
        }
        let name = create(&mut cluster, number)?;
        let victims = std::mem::take(&mut cluster.evicted);
        victims.iter().try_for_each(|it| cluster.end_pod(it))?;
        for victim in &victims {
            let its_request = running.remove(victim).context("a pod was evicted twice")?;
            let replacement = create(&mut cluster, its_request)?;
            ensure!(cluster.bind(&replacement)?, "a pod that moved has no place");
            running.insert(replacement, its_request);
        }
        moved += victims.len();
        admitted.push(cluster.bind(&name)?);
        if admitted[number] {
            running.insert(name, number);
        } else {
            ensure!(victims.is_empty(), "pods moved for nothing");
            cluster.end_pod(&name)?;
        }
    }
    Ok((packing::percent_lost(&stream, admitted), moved))
}

/// How many pods of each profile evict others.
const PREEMPTORS: usize = 20;

pub fn victims(bench: &Bench) -> Result<Vec<Row>> {
    let (nodes, mut rng) = (bench.size(1000), StdRng::seed_from_u64(0));
    let mut cluster = InMemory::new(nodes, Settings { preemption: true, ..Settings::default() })?;
    let (mut plain, mut mix) = (Vec::new(), MIX.to_vec());
    while let Some(&profile) = mix.choose(&mut rng) {
        let (before, spec) = (
            cluster.spent,
            json!({"priority": rng.random_range(0..3), "preemptionPolicy": "Never"}),
        );
        let name = cluster.create_pod(PROFILES[profile], json!({"spec": spec}))?;
        if cluster.bind(&name)? {
            plain.push(cluster.spent - before);
        } else {
            cluster.end_pod(&name)?;
            mix.retain(|it| *it != profile);
        }
    }
    let plain = Samples::of(plain).median();
    // The first pod with a selector pays for trying it on every GPU, with or without preemption.
    let before = cluster.spent;
    let first = cluster.create_pod(LARGE, json!({"spec": {"preemptionPolicy": "Never"}}))?;
    let new_selector = Row::new(
        "The first pod with a new selector, which evicts nobody",
        time(cluster.spent - before),
    );
    cluster.end_pod(&first)?;
    let row = |profile: &str| {
        let mut took = Vec::new();
        // A pod may fit into what an earlier one's victim leaves over, and then does not count.
        for created in 0.. {
            ensure!(created < 7 * PREEMPTORS, "too few are evicted for {profile}");
            let before = cluster.spent;
            cluster.create_pod(profile, json!({"spec": {"priority": 9}}))?;
            if !std::mem::take(&mut cluster.evicted).is_empty() {
                took.push(cluster.spent - before);
            }
            if took.len() == bench.size(PREEMPTORS) {
                break;
            }
        }
        let took = Samples::of(took);
        let ratio = took.median().div_duration_f64(plain);
        let work = format!("Choosing victims for {profile} among {} full GPUs", 8 * nodes);
        Ok(Row::new(
            work,
            format!("{took}, {ratio:.0} times the {} of a pod that fits", time(plain)),
        )
        .target("100 times", ratio <= 100.0))
    };
    [SMALL, "3g.40gb", LARGE].into_iter().map(row).chain([Ok(new_selector)]).collect()
}

pub fn starvation(bench: &Bench) -> Result<Vec<Row>> {
    let span = Duration::from_secs(bench.size(8 * 3600) as u64);
    let row = |(what, starvation_after): (&str, _)| {
        let (served, worst) =
            longest_wait(Settings { starvation_after, ..Settings::default() }, span)?;
        Ok(Row::new(
            format!("7g pods among 1g pods at full load, {what}"),
            format!("{served} served, and the longest wait is {} s", worst.as_secs()),
        ))
    };
    [("by default", Settings::default().starvation_after), ("with no reservations", 2 * span)]
        .into_iter()
        .map(row)
        .collect()
}

/// One small pod always waits, and one large pod. Each runs for one to ten minutes.
fn longest_wait(settings: Settings, span: Duration) -> Result<(usize, Duration)> {
    let (mut cluster, mut rng) = (InMemory::new(1, settings)?, StdRng::seed_from_u64(0));
    let (mut running, mut waiting) = (BTreeMap::<String, Duration>::new(), BTreeMap::new());
    let (mut served, mut worst) = (0, Duration::ZERO);
    while cluster.now < span {
        let now = cluster.now + Duration::from_secs(5);
        cluster.now = now;
        running
            .extract_if(.., |_, ends| *ends <= now)
            .try_for_each(|(name, _)| cluster.end_pod(&name))?;
        cluster.settle()?;
        for profile in [SMALL, LARGE] {
            loop {
                let (name, since) = match waiting.remove(profile) {
                    Some(pod) => pod,
                    None => (cluster.create_pod(profile, json!({}))?, now),
                };
                worst = if profile == LARGE { worst.max(now - since) } else { worst };
                if !cluster.bind(&name)? {
                    waiting.insert(profile, (name, since));
                    break;
                }
                served += usize::from(profile == LARGE);
                running.insert(name, now + Duration::from_secs(rng.random_range(60..=600)));
            }
        }
    }
    Ok((served, worst))
}
