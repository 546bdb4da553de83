//! The engine and its v1 adapter alone, with objects in memory in place of an API server.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use gpu_dra_crds::{DraApi, NodeAllocationState, NodeAllocationStateStatus};
use gpu_dra_e2e::build::{node, v1};
use gpu_dra_e2e::{made_up_status, manifests};
use gpu_dra_engine::{Mode, Settings, Target};
use gpu_dra_kube::{Allocator, Call, Change, Kind, Object, Reply, Verb};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, from_value, json};

use crate::Bench;
use crate::rig::{MIX, PROFILES, a100s, node_name};
use crate::table::{Row, Samples, time};

const CLAIMS_PER_NODE: usize = 10;
const DECISIONS: usize = 3000;
/// The clock's step from one pod to the next, so that periodic work is counted too.
const ARRIVAL: Duration = Duration::from_millis(10);

pub fn decisions(bench: &Bench) -> Result<Vec<Row>> {
    let (few, many) = (bench.size(500), bench.size(5000));
    let mut clusters = [Cluster::filled(bench, few)?, Cluster::filled(bench, many)?];
    let mut took = [Vec::new(), Vec::new()];
    // In turns, so that both see the machine at the same speed.
    for _ in 0..bench.size(DECISIONS).div_ceil(100) {
        for (cluster, took) in clusters.iter_mut().zip(&mut took) {
            for _ in 0..100 {
                cluster.remove_pod()?;
                took.push(cluster.add_pod()?);
            }
        }
    }
    let means = took.each_ref().map(|all| all.iter().sum::<Duration>() / all.len() as u32);
    let medians = took.map(|all| Samples::of(all).median());
    let row = |what: &str, [on_few, on_many]: [Duration; 2]| {
        let (ratio, claims) = (on_many.div_duration_f64(on_few), many * CLAIMS_PER_NODE);
        Row::new(
            format!("Engine alone, {many} nodes and {claims} claims: {what} time for a pod"),
            format!("{}, {ratio:.2} times the {} on {few} nodes", time(on_many), time(on_few)),
        )
        .target("at most twice", ratio <= 2.0)
    };
    Ok(vec![row("median", medians), row("mean", means)])
}

struct Cluster {
    allocator: Allocator,
    objects: BTreeMap<(Kind, String), Value>,
    reports: BTreeMap<String, NodeAllocationStateStatus>,
    version: u64,
    now: Duration,
    /// The time in the allocator.
    spent: Duration,
    pods: Vec<String>,
    rng: StdRng,
}

impl Cluster {
    /// A sixth of its pods have ended at random, which leaves holes.
    fn filled(bench: &Bench, nodes: usize) -> Result<Self> {
        let mode = Mode::Controller;
        let mut cluster = Self {
            allocator: Allocator::new(DraApi::V1, Settings { mode, ..Settings::default() }),
            objects: BTreeMap::new(),
            reports: BTreeMap::new(),
            version: 0,
            now: Duration::ZERO,
            spent: Duration::ZERO,
            pods: Vec::new(),
            rng: StdRng::seed_from_u64(0),
        };
        for kind in Kind::of(DraApi::V1, mode) {
            cluster.observe(Change::Listed(*kind, Vec::new()));
        }
        for class in manifests::read("manifests/device-classes.yaml")? {
            cluster.put(Kind::Class, manifests::name(&class), &class)?;
        }
        for name in (0..nodes).map(node_name) {
            cluster.reports.insert(name.clone(), made_up_status(&name, &a100s(8)));
            cluster.put(Kind::Node, &name, &node(&name).into())?;
            cluster.put(Kind::NodeState, &name, &json!({}))?;
        }
        let claims = nodes * CLAIMS_PER_NODE;
        for number in 0..claims + claims / 5 {
            bench.doing(format!("{number} pods on {nodes} nodes"));
            cluster.add_pod()?;
        }
        (0..claims / 5).try_for_each(|_| cluster.remove_pod())?;
        Ok(cluster)
    }

    /// Returns the allocator's time for all from the claim's creation to the pod's binding.
    fn add_pod(&mut self) -> Result<Duration> {
        let (name, before) = (format!("p{}", self.version), self.spent);
        let profile = PROFILES[*MIX.choose(&mut self.rng).context("no mix")?];
        self.now += ARRIVAL;
        self.put(Kind::Claim, &name, &v1::claim(&name).mig("r", profile).into())?;
        self.put(Kind::Pod, &name, &v1::pod(&name).claim("c0", &name).into())?;
        self.settle()?;
        let node = self.node_of(&name)?;
        self.put(Kind::Pod, &name, &json!({"spec": {"nodeName": node}}))?;
        self.settle()?;
        self.pods.push(name);
        Ok(self.spent - before)
    }

    fn remove_pod(&mut self) -> Result<()> {
        let name = self.pods.swap_remove(self.rng.random_range(..self.pods.len()));
        let node = self.node_of(&name)?;
        for kind in [Kind::Pod, Kind::Claim] {
            self.observe(Change::Deleted(self.typed(kind, &name)?));
            self.objects.remove(&(kind, name.clone()));
        }
        self.settle()?;
        let ledger = &self.objects[&(Kind::NodeState, node)]["spec"]["allocatedClaims"];
        ensure!(ledger[&name].is_null(), "{name} has stayed in the ledger");
        Ok(())
    }

    fn node_of(&self, name: &str) -> Result<String> {
        let field = "/status/allocation/nodeSelector/nodeSelectorTerms/0/matchFields/0/values/0";
        let node = self.objects[&(Kind::Claim, name.into())].pointer(field).and_then(Value::as_str);
        node.map(String::from).with_context(|| format!("{name} is not allocated"))
    }

    fn settle(&mut self) -> Result<()> {
        loop {
            let calls = self.timed(Allocator::decide);
            if calls.is_empty() {
                return Ok(());
            }
            for Call { target, verb } in calls {
                let (kind, name) = match &target {
                    Target::Claim(claim) => (Kind::Claim, &claim.name),
                    Target::NodeState(node) => (Kind::NodeState, node),
                    Target::Class(class) => (Kind::Class, class),
                    _ => bail!("the allocator asks to {verb:?} {target}"),
                };
                let (Verb::Create(body) | Verb::Patch(body) | Verb::PatchStatus(body)) = &verb
                else {
                    bail!("the allocator asks to {verb:?} {target}")
                };
                self.store(kind, name, body);
                let (reply, echo) = (self.typed(kind, name)?, self.typed(kind, name)?);
                self.timed(|it, now| it.completed(&target, Reply::Object(reply), now));
                self.observe(Change::Applied(echo));
            }
        }
    }

    fn put(&mut self, kind: Kind, name: &str, patch: &Value) -> Result<()> {
        self.store(kind, name, patch);
        self.observe(Change::Applied(self.typed(kind, name)?));
        Ok(())
    }

    fn store(&mut self, kind: Kind, name: &str, patch: &Value) {
        self.version += 1;
        let namespace = matches!(kind, Kind::Claim | Kind::Pod).then_some("ml");
        let version = self.version.to_string();
        let metadata =
            json!({"name": name, "uid": name, "namespace": namespace, "resourceVersion": version});
        let object = self.objects.entry((kind, name.into())).or_default();
        json_patch::merge(object, patch);
        json_patch::merge(object, &json!({"metadata": metadata}));
    }

    fn typed(&self, kind: Kind, name: &str) -> Result<Object> {
        let value = self.objects[&(kind, name.into())].clone();
        Ok(match kind {
            Kind::Claim => Object::V1Claim(from_value(value)?),
            Kind::Class => Object::DeviceClass(from_value(value)?),
            Kind::Node => Object::Node(from_value(value)?),
            Kind::Pod => Object::Pod(from_value(value)?),
            _ => NodeAllocationState { status: self.reports[name].clone(), ..from_value(value)? }
                .into(),
        })
    }

    fn observe(&mut self, change: Change) {
        self.timed(|it, now| it.observe(change, now));
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Allocator, Duration) -> T) -> T {
        let started = Instant::now();
        let result = work(&mut self.allocator, self.now);
        self.spent += started.elapsed();
        result
    }
}
