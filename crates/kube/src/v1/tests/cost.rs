//! What selectors may cost. Work is counted in steps, and never timed.

use gpu_dra_engine::matcher::EFFORT;

use super::world::*;
use crate::v1::cel::SPENT;

fn cost(work: impl FnOnce()) -> u64 {
    let before = SPENT.get();
    work();
    SPENT.get() - before
}

/// Eight selectors that every device passes, each with a large pattern of its own.
fn costly(pod: usize, attribute: &str) -> Vec<String> {
    let one = |it| format!("!{OURS}.{attribute}.matches('(\\\\w?){{900}}{pod}x{it}')");
    (0..8).map(one).collect()
}

fn gpu_with(selectors: &[String]) -> Value {
    exactly(&[from(GPU, &Vec::from_iter(selectors.iter().map(String::as_str)))])
}

/// What it costs to tell one pod, that nothing passes, in a cluster of so many nodes.
fn cost_on(nodes: usize, mut selectors: Vec<String>) -> (u64, String) {
    let mut world = World::new(&[false; 4]);
    (2..=nodes).for_each(|number| world.node(&format!("n{number}"), &[false; 4]));
    selectors.push("false".into());
    world.waiting_pod("p", gpu_with(&selectors));
    (cost(|| world.wait(2.0)), world.told("p").join("\n"))
}

#[test]
fn f50_a_selector_is_evaluated_once_for_equal_devices() {
    let mut selectors = costly(0, "productName");
    selectors.push(format!("{OURS}.brand.size() > 0"));
    let (one, many) = (cost_on(1, selectors.clone()), cost_on(20, selectors));
    assert!(one.0 > 8 * 1000 && one.1.starts_with("SelectorMatchesNothing"), "{one:?}");
    assert_eq!(many.0, one.0);
}

#[test]
fn f50_a_costly_selector_is_given_up_however_many_devices_differ() {
    let heavy =
        || vec![format!("[{}].all(a, [{0}].all(b, {OURS}.uuid != ''))", ["1"; 50].join(","))];
    let (few, many) = (cost_on(10, heavy()), cost_on(30, heavy()));
    assert!(few.1.contains("it takes too much work"), "{few:?}");
    assert_eq!(many, few);
    assert!(few.0 < 400_000, "{few:?}");

    let ordinary = cost_on(30, vec![format!("{OURS}.uuid.matches('^n[0-9]{{1,4}}-')")]);
    assert!(ordinary.1.starts_with("SelectorMatchesNothing"), "{ordinary:?}");
}

#[test]
fn f50_costly_selectors_are_paid_for_once_and_others_are_served_meanwhile() {
    let mut world = World::new(&[false]);
    for pod in 0..5 {
        let mut selectors = costly(pod, "productName");
        selectors.push(format!("{OURS}.brand.matches('(a{{1000}}){{1000}}{pod}')"));
        world.waiting_pod(&format!("costly{pod}"), gpu_with(&selectors));
    }
    let huge = "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('1e9999'))";
    world.waiting_pod("huge", gpu_with(&[huge.into()]));
    world.waiting_pod("plain", gpu_with(&[]));
    world.tenant("gpu-0");

    let mut calls = Vec::new();
    assert!(cost(|| calls = world.decide()) < EFFORT / 4);
    assert!(calls.iter().any(|it| it.target == Target::NodeState("n1".into())), "{calls:?}");
    calls.iter().for_each(|call| world.answer(call));
    world.wait(2.0);
    assert_eq!(world.reasons("plain"), ["Full"]);
    assert_eq!(world.reasons("costly4"), ["SelectorNotUnderstood"]);
    assert!(world.told("huge")[0].contains("beyond 64 bits"), "{:?}", world.told("huge"));

    world.wait(600.0);
    world.delete(Kind::Claim, "gpu-0");
    assert_eq!(cost(|| world.wait(600.0)), 0);
}
