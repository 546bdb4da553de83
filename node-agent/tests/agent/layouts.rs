//! Following a layout. Which steps a layout takes is tested with `gpu-dra-layout`.

use gpu_dra_agent::{Event, ExistingMig, GpuStep, Step};
use gpu_dra_crds::InstanceState::{Claimed, Offered, Withheld};
use gpu_dra_crds::Placement;
use gpu_dra_nvml::ErrorKind;

use crate::model::{Node, slice};

const FILE: &str = "
version: v1
mig-configs:
  all-small: [{devices: [0], mig-enabled: true, mig-devices: {1g.1gb: 4}}]
  half: [{devices: [0], mig-enabled: true, mig-devices: {2g.2gb: 1}}]
  divided: [{devices: [0], mig-enabled: true, mig-devices: {1c.4g.4gb: 2}}]
  too-much: [{devices: [0], mig-enabled: true, mig-devices: {4g.4gb: 2}}]
  disabled: [{devices: [0], mig-enabled: false}]
";

pub fn follow(node: &mut Node, config: &str) {
    if node.layouts.replace(FILE.into()).is_none() {
        node.restart();
    }
    node.edit_settings(|it| it.layout = Some(config.into()));
}

fn applied(config: &str) -> Node {
    let mut node = Node::new();
    follow(&mut node, config);
    node.run(5);
    assert_eq!(state(&node), "success");
    node
}

fn state(node: &Node) -> &str {
    node.settings.layout_state.as_deref().unwrap_or_default()
}

/// Each instance's size and its number of compute instances.
fn shape(node: &Node) -> Vec<(u32, usize)> {
    node.instances().iter().map(|it| (it.placement.size, it.compute_instances.len())).collect()
}

fn is_change(step: &Step) -> bool {
    let is_look = |it: &GpuStep| {
        matches!(it, GpuStep::Scan | GpuStep::ListProcesses | GpuStep::ReadInstance(_))
    };
    matches!(step, Step::Gpu { step, .. } if !is_look(step))
}

#[test]
fn a_crash_after_any_step_still_ends_in_each_layout() {
    let steps = Node::with_a_crash_after_each_step(|node, run| {
        for (config, expected) in
            [("divided", vec![(4, 2)]), ("disabled", vec![]), ("half", vec![(2, 1)])]
        {
            follow(node, config);
            run(node);
            assert_eq!(
                (state(node), shape(node), &node.disk),
                ("success", expected, &None),
                "{config}"
            );
        }
    });
    assert!(steps > 35, "{steps}");
}

#[test]
fn nothing_is_touched_before_the_controller_has_been_told_and_the_way_back_is_saved() {
    let holdups: [fn(&Step) -> bool; 2] =
        [|it| matches!(it, Step::PublishStatus { .. }), |it| matches!(it, Step::SaveCheckpoint(_))];
    for holdup in holdups {
        let mut node = applied("half");
        node.delays = holdup;
        follow(&mut node, "all-small");

        assert!(!node.run_until(60, is_change));
    }
}

#[test]
fn a_layouts_instances_are_lent_and_stay_whatever_the_policy_and_the_rest_is_dynamic() {
    for policy in [ExistingMig::Reclaim, ExistingMig::Ignore] {
        let mut node = applied("half");
        let before = node.instances();
        node.config.existing_mig = policy;
        node.restart();
        let start = before[0].placement.start;

        node.allocate("lent", slice(start, 2));
        node.allocate("dynamic", slice(2 - start, 1));
        ["lent", "dynamic"].iter().for_each(|uid| node.prepare(uid).unwrap());
        ["lent", "dynamic"].iter().for_each(|uid| node.deallocate(uid));
        node.run(60);

        assert_eq!(
            (node.instances(), node.states(), state(&node)),
            (before, vec![Offered], "success")
        );
    }
}

#[test]
fn f2_a_change_waits_for_the_pod_in_its_way_and_one_that_cannot_fit_touches_nothing() {
    let mut node = applied("half");
    let before = node.instances();
    node.allocate("a", slice(before[0].placement.start, 2));
    node.prepare("a").unwrap();

    follow(&mut node, "too-much");
    node.run(5);
    assert_eq!(
        (state(&node), &*node.status().condition("LayoutApplied").unwrap().reason),
        ("failed", "DoesNotFit")
    );
    follow(&mut node, "all-small");
    node.run(60);
    let message = &node.status().condition("LayoutApplied").unwrap().message;
    assert!(message.contains("pod ml/pod-a"), "{message}");
    assert_eq!((state(&node), node.instances()), ("pending", before));
    assert_eq!(node.status().gpus().next().unwrap().reserved, [Placement { start: 0, size: 4 }]);

    node.deallocate("a");
    node.run(30);
    assert_eq!((state(&node), shape(&node)), ("success", vec![(1, 1); 4]));
}

#[test]
fn a_failure_halfway_is_rolled_back_through_any_crash_and_not_tried_again() {
    Node::with_a_crash_after_each_step(|node, run| {
        node.cut(0, 2);
        node.fails = |_, step| {
            matches!(step, GpuStep::CreateGpuInstance(_, at) if at.start == 3)
                .then_some(ErrorKind::Other(999))
        };
        follow(node, "all-small");
        run(node);
        assert_eq!((state(node), shape(node)), ("failed", vec![(2, 1)]));

        node.fails = |_, _| None;
        node.restart();
        assert!(!node.run_until(30, is_change));
        node.edit_settings(|it| it.layout = None);
        node.run(1);
        follow(node, "all-small");
        node.run(5);
        assert_eq!(state(node), "success");
    });
}

#[test]
fn a_step_that_fails_and_takes_effect_all_the_same_is_rolled_back_too() {
    let mut node = Node::new();
    let creates =
        |step: &Step| matches!(step, Step::Gpu { step: GpuStep::CreateGpuInstance(..), .. });
    node.fails =
        |_, step| matches!(step, GpuStep::CreateGpuInstance(..)).then_some(ErrorKind::Other(999));
    follow(&mut node, "half");
    assert!(node.run_until(5, creates));
    node.cut_bare(0, 2);

    node.run(30);

    assert_eq!((state(&node), shape(&node)), ("failed", vec![]));
}

#[test]
fn after_a_reboot_that_turns_mig_off_the_layout_and_its_claims_come_back() {
    let mut node = applied("all-small");
    node.allocate("a", slice(1, 1));
    node.prepare("a").unwrap();
    node.run(1);

    node.gpus[0].mig_enabled = Some(false);
    node.reboot();
    node.prepare("a").unwrap();
    node.run(5);
    let before = node.instances();
    node.deallocate("a");
    node.run(60);

    assert_eq!((node.instances(), node.states(), &node.disk), (before, vec![Offered; 4], &None));
}

#[test]
fn f18_a_mode_that_stays_pending_is_asked_for_once() {
    let mut node = Node::new();
    node.fails =
        |_, step| matches!(step, GpuStep::SetMigMode(_)).then_some(ErrorKind::ResetRequired);
    follow(&mut node, "disabled");
    assert!(node.run_until(5, is_change));
    node.gpus[0].mig_pending = Some(false);

    assert!(!node.run_until(3600, is_change));
    let reason = node.status().gpus().find_map(|gpu| gpu.unavailable.clone()).unwrap().reason;
    assert_eq!((state(&node), &*reason), ("pending", "MigModePending"));
}

#[test]
fn without_a_config_map_the_label_is_left_to_mig_manager() {
    let mut node = Node::new();

    node.edit_settings(|it| it.layout = Some("all-small".into()));
    node.run(60);

    assert_eq!(
        (state(&node), node.status().condition("LayoutApplied"), shape(&node)),
        ("", None, vec![])
    );
}

fn explanation(node: &Node) -> &str {
    &node.status().condition("LayoutApplied").unwrap().message
}

fn with_mig_off() -> Node {
    let mut node = Node::new();
    node.gpus[0].mig_enabled = Some(false);
    node
}

#[test]
fn one_layout_follows_another_under_existing_mig_ignore() {
    let mut node = applied("half");
    node.config.existing_mig = ExistingMig::Ignore;
    node.restart();

    follow(&mut node, "all-small");
    node.run(30);

    assert_eq!((state(&node), shape(&node)), ("success", vec![(1, 1); 4]));
}

#[test]
fn an_offer_that_a_claim_has_taken_outlasts_its_layout_under_existing_mig_ignore() {
    let ends: [fn(&mut Node); 2] =
        [|node| node.edit_settings(|it| it.layout = None), |node| follow(node, "too-much")];
    for end_the_layout in ends {
        let mut node = applied("all-small");
        node.config.existing_mig = ExistingMig::Ignore;
        node.restart();
        node.run(5);

        node.allocate("a", slice(0, 1));
        end_the_layout(&mut node);
        node.run(5);

        assert_eq!(node.prepare("a"), Ok(()));
        assert_eq!(node.states(), [Claimed, Withheld, Withheld, Withheld]);
        node.allocate("late", slice(1, 1));
        assert!(node.prepare("late").is_err());
        node.deallocate("a");
        node.run(60);
        assert_eq!(node.states(), [Withheld; 4]);
    }
}

#[test]
fn a_mode_is_not_switched_under_a_process_of_the_host() {
    let mut node = with_mig_off();
    node.start_process(0, None);
    follow(&mut node, "half");

    assert!(!node.run_until(60, is_change));
    assert_eq!(state(&node), "pending");
    assert!(explanation(&node).contains("a process is running on it"), "{}", explanation(&node));

    node.gpus[0].processes.clear();
    node.run(30);
    assert_eq!(state(&node), "success");
}

#[test]
fn an_instance_that_a_monitor_holds_is_named_and_a_broken_file_then_fails_the_layout() {
    let mut node = applied("half");
    node.fails =
        |_, step| matches!(step, GpuStep::DestroyComputeInstance(..)).then_some(ErrorKind::InUse);

    follow(&mut node, "all-small");
    node.run(30);
    assert_eq!(state(&node), "pending");
    assert!(explanation(&node).contains("monitoring tool"), "{}", explanation(&node));

    node.observe(Event::Layouts(Ok([("config.yaml".into(), "version: [".into())].into())));
    node.run(5);
    assert_eq!(state(&node), "failed");
}

#[test]
fn a_rollback_does_not_repeat_a_switch_that_failed() {
    let mut node = with_mig_off();
    node.fails = |_, step| {
        matches!(step, GpuStep::CreateGpuInstance(..) | GpuStep::SetMigMode(false))
            .then_some(ErrorKind::Other(999))
    };
    follow(&mut node, "half");

    node.run(200);

    let is_switch_back =
        |it: &&Step| matches!(it, Step::Gpu { step: GpuStep::SetMigMode(false), .. });
    assert_eq!(node.done.iter().filter(is_switch_back).count(), 1);
    assert!(explanation(&node).contains("cannot turn MIG off yet"), "{}", explanation(&node));
}
