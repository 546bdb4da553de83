//! On seeded fleets, with seeded pods and disturbances: what `fit` promises is bound, what it refuses
//! is not, as many more fit as is said, and all views agree.

use gpu_dra_e2e::build::Pod;
use gpu_dra_e2e::manifests::name;
use gpu_dra_e2e::prelude::*;
use rand::prelude::*;

use super::views::{Causes, Views, fit};

const NODES: [&str; 3] = ["a", "b", "c"];
const PROFILES: [&str; 6] = ["1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb", "2g.12gb"];
const STEPS: usize = 24;
/// Older ones are deleted, or all that comes free would be theirs.
const MOST_WAITING: usize = 2;

pub fn scenarios() -> Vec<Scenario> {
    let on = |stage| {
        (1..=2).map(move |seed| {
            let name = format!("fit_is_right_and_all_views_agree_with_seed_{seed}");
            Scenario::new(&name, stage, async move |world| play(world, seed).await)
        })
    };
    [Stage::ControlPlane130, Stage::V1ControlPlane, Stage::StockControlPlane]
        .into_iter()
        .flat_map(on)
        .collect()
}

struct Game<'a> {
    world: &'a World,
    views: Views<'a>,
    rng: SmallRng,
    /// How many pods `fit` has promised, and how many it has refused.
    answers: [u32; 2],
}

async fn play(world: &World, seed: u64) -> Result<()> {
    let mut rng = SmallRng::seed_from_u64(seed);
    for name in NODES {
        let sliced = [models::A100_SXM4_80GB, models::H100_80GB, models::A30];
        let model = if name == "a" { sliced[0] } else { sliced[rng.random_range(0..3)] };
        let hardware = Spec::new().mig_gpus(1, model).gpus(rng.random_range(0..2), models::T4);
        let zone = if rng.random() { "east" } else { "west" };
        world.add_node(node(name).cpu("8").label("zone", zone), &hardware).await?;
    }
    // A reservation that came between a question and its pod would change the answer.
    let views = Views::start(world, &["--starvation-after=3600"]).await?;
    let whole = if world.is_v1() {
        v1::claim("whole").gpu("gpu").template()
    } else {
        claim("whole").template()
    };
    world.apply(whole).await?;
    for profile in PROFILES {
        world.mig_template(profile).await?;
    }
    let mut game = Game { world, views, rng, answers: [0; 2] };
    for step in 0..STEPS {
        match game.rng.random_range(0..10) {
            _ if step % 12 == 11 => game.count_what_fits(step).await?,
            0..=5 => game.try_a_pod(&format!("p{step:02}")).await?,
            6 => game.end_a_pod().await?,
            _ => game.disturb_a_node().await?,
        }
        game.settle(MOST_WAITING).await.with_context(|| format!("after step {step}"))?;
    }
    ensure!(game.answers.iter().all(|it| *it > 1), "this seed shows little: {:?}", game.answers);
    Ok(())
}

impl Game<'_> {
    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.rng.random_range(0..all.len())]
    }

    fn random_pod(&mut self, name: &str) -> Pod {
        let mut pod = self.world.pod(name).cpu(self.pick(&["0", "0", "0", "3", "5", "16"]));
        for index in 0..self.pick(&[1, 1, 1, 2]) {
            let template = if self.rng.random_bool(0.15) { "whole" } else { self.pick(&PROFILES) };
            pod = pod.template(&format!("c{index}"), template);
        }
        let spec = match self.rng.random_range(0..6) {
            0 => json!({"nodeSelector": {"zone": self.pick(&["east", "west"])}}),
            1 => json!({"tolerations": [{"key": "team", "operator": "Exists"}]}),
            _ => json!({}),
        };
        pod.with(json!({"spec": spec}))
    }

    async fn try_a_pod(&mut self, name: &str) -> Result<()> {
        let pod = self.random_pod(name);
        let foretold = fit(self.world, pod.clone()).await?;
        self.world.create(pod).await?;
        let fits = foretold["result"] == "Fits";
        self.answers[usize::from(!fits)] += 1;
        if fits {
            return self.world.bound(name).await.map(drop).context(foretold);
        }
        let is_as_foretold = |causes: &Causes| {
            let own = causes.get(name).map(|(reason, message)| json!([reason, message]));
            ensure!(
                own == Some(json!([foretold["reason"], foretold["message"]])),
                "{own:?} against {foretold}"
            );
            Ok(())
        };
        self.views.agree(is_as_foretold).await.map(drop)
    }

    async fn end_a_pod(&mut self) -> Result<()> {
        let pods = self.world.list(kind::POD).await?;
        match pods.choose(&mut self.rng) {
            Some(pod) => self.world.delete_pod(name(pod)).await,
            None => Ok(()),
        }
    }

    async fn disturb_a_node(&mut self) -> Result<()> {
        let (node, state) =
            (self.pick(&NODES), self.pick(&["cordoned", "team", "down", "well", "well"]));
        // A node that is down gets its taint from a controller that does not run here.
        let taint = match state {
            "team" => json!([{"key": "team", "value": "red", "effect": "NoSchedule"}]),
            "down" => json!([{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]),
            _ => Value::Null,
        };
        let ready =
            json!([{"type": "Ready", "status": if state == "down" { "False" } else { "True" }}]);
        self.world.patch_status(kind::NODE, node, json!({"conditions": ready})).await?;
        let spec = json!({"unschedulable": state == "cordoned", "taints": taint});
        self.world.patch(kind::NODE, node, json!({"spec": spec})).await.map(drop)
    }

    /// Of one more pod than is said to fit, exactly one is left over.
    async fn count_what_fits(&mut self, step: usize) -> Result<()> {
        self.settle(0).await?;
        let profile = self.pick(&PROFILES[..3]);
        let count = self.views.available(profile).await?;
        let names = Vec::from_iter((0..=count).map(|index| format!("more-{step}-{index}")));
        for name in &names {
            self.world.mig_pod(name, &[profile]).await?;
        }
        let one_waits = |causes: &Causes| {
            ensure!(
                causes.len() == 1,
                "{count} of {profile} should fit, and these wait: {causes:#?}"
            );
            Ok(())
        };
        let left_over = self.views.agree(one_waits).await?;
        for name in left_over.keys().chain(names.iter().filter(|it| !left_over.contains_key(*it))) {
            self.world.delete_pod(name).await?;
        }
        Ok(())
    }

    /// Waits until nothing is under way, and leaves no more than so many pods waiting.
    async fn settle(&self, most_waiting: usize) -> Result<()> {
        let world = self.world;
        let is_released = async || {
            let (pods, claims) =
                tokio::try_join!(world.list(kind::POD), world.list(world.claim_kind()))?;
            let bound = pods.iter().filter(|it| it["spec"]["nodeName"].is_string());
            let needed: usize =
                bound.filter_map(|it| it["spec"]["resourceClaims"].as_array()).map(Vec::len).sum();
            let mut entered = 0;
            for node in NODES {
                entered += world.node_state(node).await?.spec.allocated_claims.len();
            }
            let allocated =
                claims.iter().filter(|it| it["status"]["allocation"].is_object()).count();
            ensure!([allocated, entered] == [needed; 2], "{allocated} and {entered} for {needed}");
            Ok(())
        };
        world.until("what has ended to be released", is_released).await?;
        let none_fits = |causes: &Causes| {
            ensure!(causes.values().all(|(reason, _)| reason != "NotScheduled"), "{causes:#?}");
            Ok(())
        };
        let waiting = self.views.agree(none_fits).await?;
        for name in waiting.keys().rev().skip(most_waiting) {
            world.delete_pod(name).await?;
        }
        Ok(())
    }
}
