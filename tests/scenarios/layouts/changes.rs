//! Layouts that are applied, refused or waited for.

use gpu_dra_crds::InstanceState;
use gpu_dra_e2e::{build, prelude::*};
use nvml_sim::Calls;

use super::{
    CONDITION, CONFIG_MAP, FILE, Host, WITH_LAYOUTS, a100s, allow_layouts, mentions, save,
};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane130:
            f2_a_layout_is_applied_or_refused_or_waits_for_the_pod_in_its_way,
            f19_only_the_gpu_that_a_layout_names_is_switched,
            f20_a_layout_for_one_card_uses_that_cards_profile_ids,
            f21_layouts_and_claims_share_the_names_of_nvidia_smi,
            layouts_are_off_until_a_config_map_is_named_and_follow_its_edits,
            a_layouts_instances_outlast_claims_and_reboots_and_the_rest_stays_dynamic,
            a_layouts_compute_instances_are_given_out_as_they_are,
            the_plugin_gives_the_agents_verdict_beforehand_and_exports_what_stands;
        V1ControlPlane: on_v1_a_layout_waits_for_the_pod_in_its_way_and_is_then_published;
        Kubelets: seven_gpus_change_under_a_running_pod_and_the_eighth_when_it_ends,
    ]
}

const SEVEN: &str = "1g.5gb 1g.5gb 1g.5gb 1g.5gb 1g.5gb 1g.5gb 1g.5gb";

async fn f2_a_layout_is_applied_or_refused_or_waits_for_the_pod_in_its_way(
    world: &World,
) -> Result<()> {
    let host = Host::with_layouts(world, &a100s(1)).await?;
    host.applies("one-4g", &["4g.20gb"]).await?;
    let (standing, changes) =
        (host.machine().instances()?, host.machine().count(Calls::changes())?);

    host.ask_for("two-4g").await?;
    host.says("failed", &["two-4g", "GPU 0", "2 x 4g.20gb needs 8 compute slices"]).await?;

    host.run("train", "4g.20gb", 0).await?;
    host.ask_for("all-1g").await?;
    let (pod, claim) =
        (format!("pod {}/train", world.namespace()), world.claim_of("train", "c0").await?);
    host.says("pending", &["all-1g", "GPU 0", &pod, &claim]).await?;
    // It would fit beside the first, but on slices that the layout needs.
    world.mig_pod("late", &["2g.10gb"]).await?;
    host.rests(&["late"]).await?;
    assert_eq!(
        (host.machine().instances()?, host.machine().count(Calls::changes())?),
        (standing, changes)
    );

    world.delete_pod("train").await?;
    host.becomes(&[SEVEN]).await?;
    host.says("success", &[]).await?;
    host.reports(0, |gpu| gpu.reserved.is_empty()).await.map(drop)
}

async fn f19_only_the_gpu_that_a_layout_names_is_switched(world: &World) -> Result<()> {
    // This driver tells the profiles of a GPU only in MIG mode.
    let hardware = a100s(1).gpus(1, models::A100_PCIE_40GB).driver("535.104.05");
    let host = Host::with_layouts(world, &hardware).await?;
    let device = host.run("first", "3g.20gb", 0).await?;
    host.machine().hang(super::mode_calls())?;

    host.ask_for("second-3g").await?;
    host.reports(1, |gpu| gpu.unavailable.is_some()).await?;
    host.run("meanwhile", "1g.5gb", 0).await?;
    host.machine().clear_faults()?;

    host.applies("second-3g", &["1g.5gb 3g.20gb", "3g.20gb 3g.20gb"]).await?;
    assert_eq!(world.granted("first", "main").await?, device);
    // Two calls for each of the two claims, and none for the layout.
    assert_eq!(host.machine().count(Calls::changes().on_gpu(0))?, 4);
    Ok(())
}

async fn f20_a_layout_for_one_card_uses_that_cards_profile_ids(world: &World) -> Result<()> {
    let hardware = Spec::new().gpus(1, models::T4).mig_gpus(2, models::A30).other_profile_ids(2);
    let host = Host::with_layouts(world, &hardware).await?;

    host.applies("third-1g", &["off", "", "1g.6gb 1g.6gb 1g.6gb 1g.6gb"]).await?;

    assert_eq!(host.machine().count(Calls::changes().on_gpu(1))?, 0);
    world.gpu_pod("whole").await?;
    assert_eq!(world.granted("whole", "main").await?[0].name, "Tesla T4");
    Ok(())
}

async fn f21_layouts_and_claims_share_the_names_of_nvidia_smi(world: &World) -> Result<()> {
    let hardware =
        Spec::new().mig_gpus(2, models::A100_PCIE_80GB).mig_gpus(1, models::A100_SXM4_40GB);
    let host = Host::with_layouts(world, &hardware).await?;

    host.applies("by-model", &["7g.80gb", "1g.10gb+me", "off"]).await?;

    let standing = host.machine().instances()?;
    host.run("large", "7g.80gb", 0).await?;
    host.run("media", "1g.10gb+me", 1).await?;
    assert_eq!(host.machine().instances()?, standing);
    Ok(())
}

async fn layouts_are_off_until_a_config_map_is_named_and_follow_its_edits(
    world: &World,
) -> Result<()> {
    allow_layouts(world).await?;
    let host = Host::start(world, "n1", &a100s(1), &["--rescan-interval=1"]).await?;
    host.ask_for("one-4g").await?;
    host.rests(&[]).await?;
    host.is(&[""])?;
    assert!(host.state().await?.is_null());
    assert_eq!(host.status().await?.condition(CONDITION).map(|it| &*it.reason), Some("LayoutsOff"));

    host.agent.kill().await;
    world.in_driver_namespace().delete(kind::CONFIG_MAP, CONFIG_MAP).await?;
    host.agent.start(&WITH_LAYOUTS).await?;
    host.says("failed", &[CONFIG_MAP]).await?;
    save(world, &FILE.replace("mig-devices: {4g.20gb: 2}", "mig-device: {}")).await?;
    host.says("failed", &["line 5", "unknown key \"mig-device\""]).await?;
    save(world, &FILE.replace("one-4g", "renamed")).await?;
    host.says("failed", &["\"one-4g\"", "no such config", "renamed, second-3g"]).await?;
    save(world, &FILE.replace("4g.20gb: 1", "4g.24gb: 1")).await?;
    host.says("failed", &["GPU 0", "no profile 4g.24gb", "3g.20gb, 4g.20gb"]).await?;
    assert_eq!(host.machine().count(Calls::changes())?, 0);

    save(world, &format!("\u{feff}{}", FILE.replace('\n', "\r\n"))).await?;
    host.applies("one-4g", &["4g.20gb"]).await?;
    assert!(host.status().await?.is_ready());
    Ok(())
}

async fn a_layouts_instances_outlast_claims_and_reboots_and_the_rest_stays_dynamic(
    world: &World,
) -> Result<()> {
    let host = Host::with_layouts(world, &a100s(1)).await?;
    host.applies("one-4g", &["4g.20gb"]).await?;
    let standing = host.machine().instances()?;

    let large = host.run("large", "4g.20gb", 0).await?;
    host.run("small", "2g.10gb", 0).await?;
    assert_eq!(Some(large[0].uuid.as_str()), standing[0].uuid());
    host.is(&["2g.10gb 4g.20gb"])?;
    host.says("success", &[]).await?;
    host.end("large", 1).await?;
    host.end("small", 0).await?;
    host.reports(0, |gpu| gpu.instances.iter().map(|it| it.state).eq([InstanceState::Offered]))
        .await?;

    host.agent.restart().await?;
    world.mig_pod("too-large", &["7g.40gb"]).await?;
    host.rests(&["too-large"]).await?;
    assert_eq!(host.machine().instances()?, standing);

    world.delete_pod("too-large").await?;
    host.agent.power_off().await?;
    host.is(&[""])?;
    host.agent.power_on().await?;
    host.applies("one-4g", &["4g.20gb"]).await
}

async fn a_layouts_compute_instances_are_given_out_as_they_are(world: &World) -> Result<()> {
    let host = Host::with_layouts(world, &a100s(1)).await?;
    host.applies("divided", &["2g.10gb/2 4g.20gb"]).await?;
    let standing = host.machine().instances()?;

    let slice = mig_parameters("slice", json!({"profile": "2g.10gb", "uninitialized": true}));
    let part = json!({"profile": "1c.2g.10gb", "migDeviceClaimName": "slice"});
    let (slice, part) = (
        world.template(slice).await?,
        world.template(build::object(kind::COMPUTE_PARAMETERS, "part", part)).await?,
    );
    world
        .create(pod("pair").template("slice", &slice).template("a", &part).template("b", &part))
        .await?;
    world.bound("pair").await?;
    host.reports(0, |gpu| gpu.instances.iter().any(|it| it.state == InstanceState::Claimed))
        .await?;
    host.end("pair", 0).await?;

    host.reports(0, |gpu| gpu.instances.iter().all(|it| it.state == InstanceState::Offered))
        .await?;
    assert_eq!(host.machine().instances()?, standing);
    host.applies("one-4g", &["4g.20gb"]).await?;
    assert!(standing.contains(&host.machine().instances()?[0]));
    Ok(())
}

async fn the_plugin_gives_the_agents_verdict_beforehand_and_exports_what_stands(
    world: &World,
) -> Result<()> {
    let host = Host::with_layouts(world, &a100s(2)).await?;
    let layout = async |words: &[&str], code| {
        let output = world.kubectl_gpu(&[&["layout"], words].concat()).await?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(
            output.status.code() == Some(code),
            "{words:?} ended with {}:\n{text}",
            output.status
        );
        Ok(text)
    };
    let write = |text: &[u8]| std::fs::write(world.cluster().dir().join("layouts.yaml"), text);
    // As Windows PowerShell saves it.
    write(&Vec::from_iter(format!("\u{feff}{FILE}").encode_utf16().flat_map(u16::to_le_bytes)))?;

    let refusal = layout(&["check", "layouts.yaml", "two-4g"], 3).await?;
    let foreseen = layout(&["check", "layouts.yaml", "divided", "--node=n1"], 0).await?;
    assert_eq!(host.machine().count(Calls::changes())?, 0);
    host.ask_for("two-4g").await?;
    mentions(&refusal, &[&host.says("failed", &["two-4g"]).await?])?;
    host.applies("divided", &["2g.10gb/2 4g.20gb"; 2]).await?;
    let cells = "[a a a a|b b|. .]";
    mentions(&foreseen, &[cells])?;
    mentions(&String::from_utf8(world.kubectl_gpu(&["status"]).await?.stdout)?, &[cells])?;

    write(layout(&["export", "n1"], 0).await?.as_bytes())?;
    mentions(&layout(&["check", "layouts.yaml"], 0).await?, &["already applied"])?;
    write(b"version: v1\nmig-config: {}")?;
    mentions(
        &layout(&["check", "layouts.yaml"], 1).await?,
        &["layouts.yaml", "line 2", "mig-config"],
    )?;
    mentions(&layout(&["export", "n9"], 1).await?, &["n9"])
}

async fn seven_gpus_change_under_a_running_pod_and_the_eighth_when_it_ends(
    world: &World,
) -> Result<()> {
    let host = Host::with_layouts(world, &a100s(8)).await?;
    host.applies("two-3g", &["3g.20gb 3g.20gb"; 8]).await?;
    let device = host.run("train", "3g.20gb", 7).await?;
    let running = world.running("train").await?["status"]["containerStatuses"].take();
    assert_eq!(world.seen("train", "main").await?, device);

    host.ask_for("all-1g").await?;

    let mut expected = [SEVEN; 8];
    expected[7] = "3g.20gb 3g.20gb";
    host.becomes(&expected).await?;
    host.says("pending", &[&format!("GPU 7 waits for pod {}/train", world.namespace())]).await?;
    host.run("small", "1g.5gb", 0).await?;
    world.seen("small", "main").await?;
    mentions(&world.exec("train", "main", &["nvidia-smi", "-L"]).await?, &[&device[0].uuid])?;
    assert_eq!(world.running("train").await?["status"]["containerStatuses"], running);

    world.delete_pod("train").await?;
    host.applies("all-1g", &[SEVEN; 8]).await
}

async fn on_v1_a_layout_waits_for_the_pod_in_its_way_and_is_then_published(
    world: &World,
) -> Result<()> {
    let publishes = async |expected: &[&str]| {
        let check = async || {
            let devices = world.published("n1").await?;
            let open: Vec<_> = devices.iter().filter(|it| !it.is_tainted()).collect();
            let profiles: Vec<_> =
                open.iter().map(|it| it.attribute("profile").as_str().unwrap_or("whole")).collect();
            ensure!(profiles == expected, "it offers {profiles:?}");
            ensure!(open.iter().all(|it| it.attribute("uuid").is_string()), "one is not cut");
            Ok(())
        };
        world.until(&format!("{expected:?} to be published"), check).await
    };
    let host = Host::with_layouts(world, &a100s(1)).await?;
    world.mig_pod("train", &["4g.20gb"]).await?;
    world.bound("train").await?;
    let device = world.granted("train", "main").await?;

    host.ask_for("two-3g").await?;
    host.says("pending", &["two-3g", &format!("pod {}/train", world.namespace())]).await?;
    publishes(&[]).await?;
    world.mig_pod("late", &["3g.20gb"]).await?;
    host.rests(&["late"]).await?;
    assert_eq!(world.granted("train", "main").await?, device);

    world.delete_pod("train").await?;
    host.applies("two-3g", &["3g.20gb 3g.20gb"]).await?;
    publishes(&["3g.20gb"; 2]).await?;
    world.bound("late").await?;
    world.granted("late", "main").await?;
    host.end("late", 0).await?;
    host.is(&["3g.20gb 3g.20gb"])?;

    host.applies("all-disabled", &["off"]).await?;
    publishes(&["whole"]).await
}
