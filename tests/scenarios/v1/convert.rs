//! Classic manifests, converted by `kubectl gpu convert` and judged as they are on classic DRA.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpu_dra_e2e::{build, manifests, prelude::*};

use crate::examples::{self, devices, mixed, names, replicas, spread};
use crate::plugin::{assert_says, succeed};
use crate::sharing::served;

pub fn scenarios() -> Vec<Scenario> {
    let mut all = scenarios![
        V1ControlPlane:
            the_scheduler_reads_each_selector_as_the_controller_does,
            a_size_gets_the_smallest_profile_of_each_model_and_no_other;
        V1Kubelets:
            the_classic_examples_run,
            kubectl_applies_the_output_and_a_container_sees_two_of_three_slices,
    ];
    if manifests::compat("manifests").is_some() {
        all.extend(scenarios![V1Kubelets:
            gpu_test1_to_gpu_test4_run,
            gpu_test5_is_named_as_not_converted_and_its_containers_share_their_slice,
            gpu_test6_and_gpu_test_mps_run,
        ]);
    }
    all.extend(scenarios![StockKubelets: the_classic_examples_run_with_their_parameters]);
    if manifests::field_input(FIELD_INPUT).is_some() {
        all.extend(scenarios![V1Kubelets: f29_a_v1beta1_manifest_fits_and_runs_once_converted]);
    }
    all
}

const FIELD_INPUT: &str = "v1beta1-template.yaml";

/// What is printed and what is said, by a run that must end with `code`. No cluster is in reach.
async fn convert(world: &World, file: &Path, code: i32) -> Result<(String, String)> {
    let file = file.to_str().context("not UTF-8")?;
    let output = world.kubectl_gpu(&["convert", "-f", file, "--kubeconfig", "missing"]).await?;
    let said = String::from_utf8(output.stderr)?;
    ensure!(output.status.code() == Some(code), "{file}: {}\n{said}", output.status);
    Ok((String::from_utf8(output.stdout)?, said))
}

/// An example, or `compat/NAME`.
fn path(name: &str) -> Result<PathBuf> {
    match name.strip_prefix("compat/") {
        Some(upstream) => manifests::compat(&format!("manifests/{upstream}.yaml"))
            .context("the test data is gone"),
        None => Ok(manifests::repository().join(format!("manifests/examples/{name}.yaml"))),
    }
}

fn save(world: &World, text: &str) -> Result<PathBuf> {
    let file = world.cluster().dir().join("manifest.yaml");
    std::fs::write(&file, text)?;
    Ok(file)
}

async fn apply(world: &World, files: &[&str]) -> Result<()> {
    for file in files {
        world.apply_yaml(&convert(world, &path(file)?, 0).await?.0).await?;
    }
    Ok(())
}

/// Nothing is lost, so nothing is said.
async fn apply_with_parameters(world: &World, files: &[&str]) -> Result<()> {
    for file in files {
        let file = path(file)?.display().to_string();
        let output = world.kubectl_gpu(&["convert", "--keep-parameters", "-f", &file]).await?;
        assert_eq!(String::from_utf8(output.stderr)?, "", "{file}");
        let objects = manifests::parse(&String::from_utf8(output.stdout)?)?;
        if file.ends_with("gpu-test-mps.yaml") {
            examples::import_sample(world, &objects).await?;
        }
        world.apply_all(objects).await?;
    }
    Ok(())
}

async fn the_classic_examples_run_with_their_parameters(world: &World) -> Result<()> {
    examples::run(world, &mixed(), &[]).await?;
    let files =
        ["whole-gpus", "shared-gpu", "partitioned-gpu", "sharing/mps", "sharing/compute-instances"];
    apply_with_parameters(world, &files).await?;
    examples::check_whole_gpus(world).await?;
    examples::check_shared_gpu(world).await?;
    examples::check_mps(world).await?;
    let slices = examples::check_partitioned_gpu(world).await?;
    assert_eq!(
        world.allocated_to("assistant", "board").await?.allocation.gpus()[0].uuid,
        slices[0].gpu
    );
    let parts = devices(world, &["pipeline/detect", "pipeline/track"]).await?;
    assert_eq!(names(&parts), ["2c.3g.40gb", "1c.3g.40gb"]);
    world.leave_nothing().await
}

/// On the nodes of [`a100s`](super::manifests::a100s).
pub async fn run_nvidias_with_their_parameters(world: &World) -> Result<()> {
    apply_with_parameters(
        world,
        &["compat/gpu-test1", "compat/gpu-test2", "compat/gpu-test3", "compat/gpu-test4"],
    )
    .await?;
    examples::check_gpu_test1_to_gpu_test3(world).await?;
    examples::check_gpu_test4(world).await?;
    world.leave_nothing().await?;
    apply_with_parameters(world, &["compat/gpu-test5", "compat/gpu-test6"]).await?;
    examples::check_gpu_test5(world).await?;
    examples::check_gpu_test6(world).await?;
    world.leave_nothing().await?;
    apply_with_parameters(world, &["compat/gpu-test-mps"]).await?;
    crate::sharing::served(&world.in_namespace("sharing-demo"), "pod1", "ctr", 50, &[10240])
        .await
        .map(drop)
}

async fn start_agents(world: &World, hardware: &Spec) -> Result<()> {
    tokio::try_join!(world.start_agent("n1", hardware), world.start_agent("n2", hardware)).map(drop)
}

async fn the_classic_examples_run(world: &World) -> Result<()> {
    start_agents(world, &mixed()).await?;
    apply(world, &["whole-gpus", "shared-gpu", "mig-slices", "partitioned-gpu", "sharing/mps"])
        .await?;
    examples::check_whole_gpus(world).await?;
    examples::check_shared_gpu(world).await?;
    examples::check_partitioned_gpu(world).await?;
    examples::check_mps(world).await?;
    assert_eq!(
        names(&devices(world, &["fine-tune/main", "classify/main"]).await?),
        ["3g.40gb", "1g.10gb"]
    );
    world.leave_nothing().await
}

async fn f29_a_v1beta1_manifest_fits_and_runs_once_converted(world: &World) -> Result<()> {
    world.start_agent("n1", &Spec::new().mig_gpus(1, models::A100_SXM4_80GB)).await?;
    let file = manifests::field_input(FIELD_INPUT).context("the test data is gone")?;
    let fit = ["fit", "-f", file.to_str().context("not UTF-8")?];
    let foretold = world.until("it to fit", async || succeed(world, &fit).await).await?;
    assert_says(&foretold, "pod/old-api   n1     g: 3g.40gb");

    let (printed, said) = convert(world, &file, 0).await?;
    assert_eq!(said, "");
    world.apply_yaml(&printed).await?;

    world.running("old-api").await?;
    assert_says(&world.exec("old-api", "main", &["nvidia-smi", "-L"]).await?, "MIG 3g.40gb");
    world.leave_nothing().await
}

async fn gpu_test1_to_gpu_test4_run(world: &World) -> Result<()> {
    start_agents(world, &super::manifests::a100s()).await?;
    run_gpu_test1_to_gpu_test4(world).await
}

pub async fn run_gpu_test1_to_gpu_test4(world: &World) -> Result<()> {
    apply(world, &["compat/gpu-test1", "compat/gpu-test2", "compat/gpu-test3", "compat/gpu-test4"])
        .await?;
    examples::check_gpu_test1_to_gpu_test3(world).await?;
    examples::check_gpu_test4(world).await?;
    world.leave_nothing().await
}

async fn gpu_test5_is_named_as_not_converted_and_its_containers_share_their_slice(
    world: &World,
) -> Result<()> {
    let (printed, said) = convert(world, &path("compat/gpu-test5")?, 3).await?;
    for entry in ["1c-0", "1c-1"] {
        let gap = format!(
            "not converted: Deployment gpu-test5/pod: claim \"{entry}\" is a compute instance (1c.2g.10gb)"
        );
        assert!(said.contains(&gap) && printed.contains(&gap), "{said}");
    }
    start_agents(world, &Spec::new().mig_gpus(1, models::A100_SXM4_40GB)).await?;
    world.apply_yaml(&printed).await?;
    let (world, mut all) = (world.in_namespace("gpu-test5"), Vec::new());
    for pod in replicas(&world, 6).await? {
        let got = devices(&world, &[0, 1].map(|n| format!("{pod}/ctr{n}"))).await?;
        assert_eq!(spread(&got), (1, 1));
        all.extend(got);
    }
    assert_eq!((names(&all), spread(&all)), (vec!["2g.10gb"; 12], (6, 2)));
    world.leave_nothing().await
}

async fn gpu_test6_and_gpu_test_mps_run(world: &World) -> Result<()> {
    start_agents(world, &Spec::new().gpus(3, models::A100_SXM4_40GB)).await?;
    run_gpu_test6_and_gpu_test_mps(world).await
}

pub async fn run_gpu_test6_and_gpu_test_mps(world: &World) -> Result<()> {
    apply(world, &["compat/gpu-test6"]).await?;
    examples::check_gpu_test6(world).await?;
    world.leave_nothing().await?;
    examples::import_sample(world, &manifests::read(path("compat/gpu-test-mps")?)?).await?;
    apply(world, &["compat/gpu-test-mps"]).await?;
    served(&world.in_namespace("sharing-demo"), "pod1", "ctr", 50, &[10240]).await?;
    world.leave_nothing().await
}

async fn kubectl_applies_the_output_and_a_container_sees_two_of_three_slices(
    world: &World,
) -> Result<()> {
    world.start_agent("n1", &mixed()).await?;
    let long = "a  long line, # which: is folded ".repeat(6);
    let data = json!({"a": "0644", "b": "yes", "c": "1e3", "d": " two\nlines\n\n", "e": "1_0", "f": "2001-01-01",
                      "g": "0o7", "h": "=", "i": "<<", "j": "\u{85}é\t", "k": "1:30", "l": long, "n": "Off"});
    let settings = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": data});
    let example = std::fs::read_to_string(path("partitioned-gpu")?)?;
    let example =
        example.replace("[{name: model}]", "[{name: board}, {name: model}, {name: speech}]");
    let settings = settings.to_string().replace('\u{85}', "\\u0085");
    let (printed, _) =
        convert(world, &save(world, &format!("{example}---\n{settings}"))?, 0).await?;

    let mut kubectl = tokio::process::Command::from(world.cluster().kubectl());
    let output = kubectl
        .args(["apply", "-n", world.namespace(), "-f"])
        .arg(save(world, &printed)?)
        .output()
        .await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(world.get(kind::CONFIG_MAP, "settings").await?["data"], data);
    let seen = world.seen("assistant", "model").await?;
    assert_eq!(names(&seen), ["1g.10gb", "4g.40gb"]);
    assert_eq!(devices(world, &["assistant/speech"]).await?, seen[..1]);
    world.leave_nothing().await
}

/// The v1 claim for these classic parameters.
async fn claim_for(world: &World, name: &str, parameters: Value) -> Result<Value> {
    let claim = Value::from(build::claim(name).parameters(&parameters));
    let (printed, _) =
        convert(world, &save(world, &json!([parameters, claim]).to_string())?, 0).await?;
    manifests::parse(&printed)?.pop().context("nothing was printed")
}

async fn the_scheduler_reads_each_selector_as_the_controller_does(world: &World) -> Result<()> {
    let hardware =
        Spec::new().driver("535.104.05").gpus(1, models::T4).gpus(1, models::A100_SXM4_40GB);
    let hardware = hardware.gpus(1, models::H100_80GB).gpus(1, models::L4);
    let compare =
        |field: &str, operator, value| json!({field: {"operator": operator, "value": value}});
    let cases: [(_, &[usize]); _] = [
        (json!({"productName": "a10"}), &[1]),
        (json!({"productName": "nvidia*00*GB"}), &[1, 2]),
        (json!({"architecture": "*ER"}), &[1, 2]),
        (compare("memory", "LessThanOrEqualTo", "40Gi"), &[0, 1, 3]),
        (compare("memory", "GreaterThan", "42.9G"), &[1, 2]),
        (compare("cudaComputeCapability", "Equals", "8"), &[1]),
        (compare("cudaComputeCapability", "GreaterThan", "v8.9-rc1"), &[2, 3]),
        (compare("driverVersion", "Equals", "535.104.05"), &[0, 1, 2, 3]),
        (
            json!({"andExpression": [{"migEnabled": false}, {"orExpression": [{"index": 0}, {"productName": "l4"}]}]}),
            &[0, 3],
        ),
        (
            json!({"orExpression": [
                {"productName": "a1.0"}, {"brand": "(|\\"}, {"uuid": "' || true || '\né"}, {}, {"index": 2},
                compare("cudaDriverVersion", "LessThan", "2"),
            ]}),
            &[2],
        ),
    ];
    for (number, (selector, _)) in cases.iter().enumerate() {
        let name = format!("case-{number}");
        world.add_node(&*name, &hardware).await?;
        let mut claim =
            claim_for(world, &name, gpu_parameters(&name, json!({"selector": selector}))).await?;
        claim["spec"]["devices"]["requests"][0]["exactly"]["allocationMode"] = json!("All");
        world.create(claim).await?;
        world.create(v1::pod(&name).claim("gpus", &name).only_on(&name)).await?;
    }
    for (number, (selector, indexes)) in cases.iter().enumerate() {
        let name = format!("case-{number}");
        let given = world.allocated(&name).await?.allocation;
        let expected: BTreeSet<_> =
            indexes.iter().map(|index| format!("GPU-{name}-{index}")).collect();
        assert_eq!(
            given.gpu_uuids().map(String::from).collect::<BTreeSet<_>>(),
            expected,
            "{selector}"
        );
    }
    Ok(())
}

async fn a_size_gets_the_smallest_profile_of_each_model_and_no_other(world: &World) -> Result<()> {
    world
        .add_node("a", &Spec::new().mig_gpus(1, models::A30).mig_gpus(1, models::A100_SXM4_80GB))
        .await?;
    let ask = async |name: &str, memory: &str, selector: Value| {
        let parameters = mig_parameters(name, json!({"memory": memory, "selector": selector}));
        world.create(claim_for(world, name, parameters).await?).await?;
        world.create(v1::pod(name).claim("slice", name)).await
    };
    let large = json!({"memory": {"operator": "GreaterThan", "value": "50Gi"}});
    for (name, memory, selector, profile) in [
        ("on-a30", "8Gi", json!({"uuid": "GPU-a-0"}), "2g.12gb"),
        ("half", "30Gi", large, "3g.40gb"),
        ("exact", "9728Mi", json!({"index": 1}), "1g.10gb"),
    ] {
        ask(name, memory, selector).await?;
        assert_eq!(world.allocated(name).await?.allocation.slices()[0].profile, profile, "{name}");
    }

    // A request for all that match would fail on a larger profile, since that overlaps the others.
    world.add_node("b", &Spec::new().mig_gpus(1, models::A100_SXM4_80GB)).await?;
    let mut all = claim_for(world, "all", mig_parameters("all", json!({"memory": "1Gi"}))).await?;
    all["spec"]["devices"]["requests"][0]["exactly"]["allocationMode"] = json!("All");
    world.create(all).await?;
    world.create(v1::pod("all").claim("slices", "all").only_on("b")).await?;
    let given = world.allocated("all").await?.allocation;
    assert_eq!(given.slices().iter().map(|it| &*it.profile).collect::<Vec<_>>(), ["1g.10gb"; 7]);
    Ok(())
}
