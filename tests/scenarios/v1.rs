//! The driver on `resource.k8s.io/v1`.

mod admin;
mod allocation;
mod controller;
mod convert;
mod health;
mod install;
pub mod manifests;
mod modes;
mod plugin;
mod pools;
mod recovery;
mod slices;
mod traps;
mod trust;

use gpu_dra_e2e::Scenario;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = Vec::new();
    let mut topic = |name, scenarios: Vec<Scenario>| {
        all.extend(scenarios.into_iter().map(|scenario| scenario.under(name)));
    };
    topic("admin", admin::scenarios());
    topic("allocation", allocation::scenarios());
    topic("modes", modes::scenarios());
    topic("traps", traps::scenarios());
    topic("controller", controller::scenarios());
    topic("convert", convert::scenarios());
    topic("recovery", recovery::scenarios());
    topic("slices", slices::scenarios());
    topic("health", health::scenarios());
    topic("pools", pools::scenarios());
    topic("plugin", plugin::scenarios());
    topic("install", install::scenarios());
    topic("manifests", manifests::scenarios());
    topic("trust", trust::scenarios());
    all
}
