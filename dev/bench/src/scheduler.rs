//! How well a real cluster packs on `resource.k8s.io/v1`. The scheduler takes the first device that
//! fits, so in its mode the driver chooses only their order.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use futures::future::{join_all, try_join_all};
use gpu_dra_crds::Slice;
use gpu_dra_e2e::build::{node, v1};
use gpu_dra_e2e::{Version, World, kind, made_up_slices, made_up_status};
use gpu_dra_v1::Catalog;
use gpu_dra_v1::names::pool_name;
use nvml_sim::Spec;
use planner_bench::packing::{self, Arrival, GPUS_PER_NODE, MIXES, Mix};
use serde_json::json;

use crate::Bench;
use crate::rig::{on_stock, on_version};
use crate::sightings::Sightings;
use crate::table::Row;

const NODES: usize = 2;
const GPUS: usize = NODES * GPUS_PER_NODE;
const REQUESTS: usize = 1200;
/// Enough for some requests to come after the warm-up.
const FEWEST_REQUESTS: usize = 160;
const LANE_LABEL: &str = "lane";

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Ours,
    /// By GPU, then by position.
    Ascending,
    /// Nothing is published, and the controller picks.
    Planned,
}

pub async fn packing(bench: &Bench) -> Result<Vec<Row>> {
    let (mixes, requests) = (&MIXES[..3], bench.size(REQUESTS).max(FEWEST_REQUESTS));
    let served = Cell::new(0);
    let count = || {
        served.set(served.get() + 1);
        bench.doing(format!("{} of {} requests", served.get(), 2 * mixes.len() * requests));
    };
    on_version(Version::V1_34, 0, async |world| {
        let measure = async |&mix: &Mix| {
            let stream = packing::stream(mix, GPUS, packing::SEEDS.start, requests);
            let lost =
                async |order| Lane::open(world, mix, order).await?.run(&stream, &count).await;
            let (ours, ascending) = tokio::try_join!(lost(Order::Ours), lost(Order::Ascending))?;
            let planner = packing::turned_away_by_planner(mix, GPUS, &stream);
            let measured =
                format!("{ours:.1}% (ascending {ascending:.1}%, classic planner {planner:.1}%)");
            Ok(Row::new(format!("1.34, turned away from {GPUS} GPUs: {mix}"), measured))
        };
        try_join_all(mixes.iter().map(measure)).await
    })
    .await
}

/// Each mix has a cluster to itself, since a controller learns from all demand that it sees.
pub async fn packing_in_controller_mode(bench: &Bench) -> Result<Vec<Row>> {
    let requests = bench.size(REQUESTS).max(FEWEST_REQUESTS);
    let measure = async |&mix: &Mix| {
        let stream = packing::stream(mix, GPUS, packing::SEEDS.start, requests);
        let run = async |world: &World| {
            Lane::open(world, mix, Order::Planned).await?.run(&stream, &|| {}).await
        };
        let (ours, planner) =
            (on_stock(run).await?, packing::turned_away_by_planner(mix, GPUS, &stream));
        let work = format!("Controller mode, turned away from {GPUS} GPUs: {mix}");
        Ok(Row::new(work, format!("{ours:.1}% (classic planner {planner:.1}%)"))
            .target("within 0.5 points", ours <= planner + 0.5))
    };
    join_all(MIXES[..3].iter().map(measure)).await.into_iter().collect()
}

/// Nodes and a namespace that serve one stream, one request at a time.
struct Lane {
    world: World,
    profiles: Vec<&'static str>,
    /// What each published device is, by pool and name.
    devices: BTreeMap<(String, String), Slice>,
    /// Bindings, and the scheduler's refusals if it allocates.
    verdicts: Sightings,
    explanations: Sightings,
    deletions: Sightings,
}

impl Lane {
    async fn open(world: &World, mix: Mix, order: Order) -> Result<Self> {
        let (world, mut devices) = (world.new_namespace().await?, BTreeMap::new());
        for number in 0..NODES {
            let name = format!("{}-{number}", world.namespace());
            let node = node(&name).label(LANE_LABEL, world.namespace());
            let status = made_up_status(&name, &Spec::new().mig_gpus(GPUS_PER_NODE, mix.model));
            let (catalog, mut slices) = (Catalog::of(&status), Vec::new());
            if order == Order::Planned {
                world.add_node_reporting(node, &status).await?;
            } else {
                world.create(node).await?;
                slices = made_up_slices(&name, &status, true);
            }
            for mut slice in slices {
                let listed = slice.spec.devices.get_or_insert_default();
                let place = |device: &str| {
                    let entry = catalog.get(device)?;
                    Some((entry.gpu.index, entry.slice()?.placement.start))
                };
                if order == Order::Ascending {
                    listed.sort_by_key(|device| place(&device.name));
                }
                world.create(serde_json::to_value(slice)?).await?;
            }
            let cut = catalog
                .entries()
                .filter_map(|it| Some(((pool_name(&name), it.name.clone()), it.slice()?)));
            devices.extend(cut);
        }
        let lane = Self {
            profiles: packing::plain_profiles(mix.model).iter().map(|it| it.name).collect(),
            devices,
            verdicts: match order {
                Order::Planned => Sightings::bindings(&world).await?,
                _ => Sightings::verdicts(&world).await?,
            },
            explanations: Sightings::explained_pods(&world).await?,
            deletions: Sightings::claim_deletions(&world).await?,
            world,
        };
        match order {
            Order::Planned => drop(lane.world.start_controller(&[]).await?),
            _ => lane.warm_up().await?,
        }
        Ok(lane)
    }

    /// Waits until the scheduler knows the slices, so that it refuses nothing for lack of them.
    async fn warm_up(&self) -> Result<()> {
        self.submit("warm-up", self.profiles[0]).await?;
        self.world.bound("warm-up").await?;
        self.release("warm-up").await
    }

    /// The percentage that is turned away.
    async fn run(self, stream: &[Arrival], count: &impl Fn()) -> Result<f64> {
        let (mut running, mut admitted) = (Vec::<(f64, String, &Slice)>::new(), Vec::new());
        for (number, arrival) in stream.iter().enumerate() {
            let ended: Vec<_> =
                running.extract_if(.., |(leaves, ..)| *leaves <= arrival.time).collect();
            try_join_all(ended.iter().map(|(_, name, _)| self.release(name))).await?;
            let (name, profile) = (format!("p{number}"), self.profiles[arrival.profile]);
            let granted = self.admit(&name, profile).await?;
            admitted.push(granted.is_some());
            let is_free = |slice: &Slice| !running.iter().any(|(.., held)| overlap(held, slice));
            if let Some(slice) = granted {
                ensure!(is_free(slice), "{name} was given {slice:?}, which is in use");
                running.push((arrival.leaves, name, slice));
            } else {
                let free = self.devices.values().find(|it| it.profile == profile && is_free(it));
                ensure!(free.is_none(), "{name} was refused although {free:?} is free");
                self.release(&name).await?;
            }
            count();
        }
        Ok(packing::percent_lost(stream, admitted))
    }

    async fn submit(&self, name: &str, profile: &str) -> Result<()> {
        self.world.create(v1::claim(name).mig("mig", profile)).await?;
        let here = json!({"spec": {"nodeSelector": {LANE_LABEL: self.world.namespace()}}});
        self.world.create(v1::pod(name).claim("c0", name).with(here)).await.map(drop)
    }

    async fn admit(&self, name: &str, profile: &str) -> Result<Option<&Slice>> {
        self.submit(name, profile).await?;
        tokio::select! {
            seen = self.verdicts.of(name) => seen?,
            seen = self.explanations.of(name) => seen?,
        };
        let claim = self.world.get(kind::V1_CLAIM, name).await?;
        let result = &claim["status"]["allocation"]["devices"]["results"][0];
        let key = |field: &str| result[field].as_str().map(str::to_owned);
        let known = |key| self.devices.get(&key).with_context(|| format!("{key:?} is unknown"));
        key("pool").zip(key("device")).map(known).transpose()
    }

    /// Whoever allocates sees claims in order, so it knows of this release before the next request.
    async fn release(&self, name: &str) -> Result<()> {
        self.world.delete_within(kind::POD, name, 0).await?;
        self.world.delete(kind::V1_CLAIM, name).await?;
        self.deletions.of(name).await?;
        let is_erased = async || {
            let states = self.world.cluster().objects().list(kind::NODE_STATE).await?;
            let ledgers = states.iter().filter_map(|it| it["spec"]["allocatedClaims"].as_object());
            ensure!(
                ledgers.flatten().all(|(_, it)| it["claimInfo"]["name"] != name),
                "it is there"
            );
            Ok(())
        };
        self.world.until(&format!("{name} to leave its ledger"), is_erased).await
    }
}

fn overlap(one: &Slice, other: &Slice) -> bool {
    one.parent_uuid == other.parent_uuid && one.placement.overlaps(other.placement)
}
