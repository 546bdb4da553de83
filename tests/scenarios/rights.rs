//! What each program says when the API server's authorizer refuses it.

use gpu_dra_e2e::{build, manifests, prelude::*};

use crate::layouts::WITH_LAYOUTS;
use crate::plugin::{assert_says, refusal, succeed};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane130: f43_each_program_names_the_right_that_it_lacks_in_one_line;
        V1ControlPlane: f43_each_program_names_the_right_that_it_lacks_in_one_line,
    ]
}

/// Makes an account without any role, and returns its name and the flag that acts as it.
async fn visitor(world: &World) -> Result<(String, String)> {
    let name = format!("visitor-{}", world.namespace());
    let account = build::object(kind::SERVICE_ACCOUNT, &name, Value::Null);
    world.in_driver_namespace().create(account).await?;
    let path = world.cluster().dir().join(&name);
    world.cluster().endpoint().write_kubeconfig(&path, &world.site().token(&name, None).await?)?;
    Ok((name, format!("--kubeconfig={}", path.display())))
}

/// Lets the account list NodeAllocationStates, and nothing else.
async fn let_list_node_states(world: &World, account: &str) -> Result<()> {
    let object = |kind| {
        build::object(kind::Kind::new("rbac.authorization.k8s.io/v1", kind), account, Value::Null)
    };
    let (mut role, mut binding) = (object("ClusterRole"), object("ClusterRoleBinding"));
    role["rules"] = json!([{"apiGroups": ["nas.gpu.resource.nvidia.com"], "resources": ["nodeallocationstates"], "verbs": ["list"]}]);
    binding["roleRef"] = json!({"kind": "ClusterRole", "name": account});
    binding["subjects"] =
        json!([{"kind": "ServiceAccount", "name": account, "namespace": "gpu-dra"}]);
    world.apply_all([role, binding]).await
}

#[track_caller]
fn assert_names(line: &str, right: &str) {
    assert_says(line, right);
    assert!(line.trim().lines().count() == 1 && line.len() < 500 && !line.contains('{'), "{line}");
}

async fn logged_line(daemon: &Daemon, right: &str) -> Result<()> {
    daemon.logged(right).await?;
    let log = daemon.log();
    log.lines().filter(|line| line.contains(right)).for_each(|line| assert_names(line, right));
    ensure!(!log.contains("Status {"), "{log}");
    Ok(())
}

async fn f43_each_program_names_the_right_that_it_lacks_in_one_line(world: &World) -> Result<()> {
    const STATES: &str = r#"cannot list resource "nodeallocationstates""#;
    // A proxy would hold the denials against the manifests.
    let world = &world.without_proxies();
    let agent = world.new_agent("a", &Spec::new().gpus(1, models::T4)).await?;
    world
        .patch(kind::NODE, "a", json!({"metadata": {"labels": {"nvidia.com/mig.config": "x"}}}))
        .await?;
    agent.start_with_env(&WITH_LAYOUTS, &[("RUST_LOG", "info")]).await?;
    let (account, visitor) = visitor(world).await?;

    let layouts = "{version: v1, mig-configs: {off: [{devices: all, mig-enabled: false}]}}";
    std::fs::write(world.cluster().dir().join("rights.yaml"), layouts)?;
    let folder = if world.is_v1() { "examples/v1" } else { "examples" };
    let pods = format!("{}/manifests/{folder}/mig-slices.yaml", manifests::repository().display());
    let commands = [
        (&["status"][..], STATES),
        (&["status", "--watch"], STATES),
        (&["cordon", "a", "0"], STATES),
        (&["uncordon", "a", "0"], STATES),
        (&["layout", "export", "a"], STATES),
        (&["layout", "check", "rights.yaml"], STATES),
        (&["profiles"], "cannot list resource"),
        (&["why"], "cannot list resource"),
        (&["fit", "-f", &pods], "cannot list resource"),
        (&["dashboard"], "cannot list resource"),
        (&["takeover"], if world.is_v1() { "" } else { "cannot get resource" }),
    ];
    for (command, right) in commands.into_iter().filter(|(_, right)| !right.is_empty()) {
        let line = refusal(world, &[command, &[&visitor]].concat()).await?;
        assert_names(&line, right);
        assert_says(&line, "ask for a role");
    }
    let findings = succeed(world, &["doctor", &visitor]).await?;
    assert_names(findings.lines().find(|it| it.contains(" agents ")).context("none")?, STATES);
    ensure!(!findings.contains('{'), "{findings}");

    let_list_node_states(world, &account).await?;
    agent.ready(world).await?;
    let status = async || succeed(world, &["status", &visitor]).await;
    assert_says(&world.until("the role to act", status).await?, "Tesla T4  free");
    let line = refusal(world, &["cordon", "a", "0", &visitor]).await?;
    assert_names(&line, r#"cannot get resource "nodes""#);

    let right = r#"cannot list resource "configmaps""#;
    logged_line(&agent, right).await?;
    let status = world.node_state("a").await?.status;
    let message = &status.condition("LayoutApplied").context("no condition")?.message;
    assert_names(message, right);
    assert_says(message, "manifests/layouts");

    let controller = world.start_controller(&[&visitor]).await?;
    logged_line(&controller, r#"cannot get resource "leases""#).await?;
    controller.start(&[&visitor, "--leader-elect=false"]).await?;
    let first = match world.is_v1() {
        true => r#"cannot list resource "deviceclasses""#,
        false => r#"cannot watch resource "nodeallocationstates""#,
    };
    logged_line(&controller, first).await
}
