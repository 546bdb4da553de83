//! CEL as people write it, and as nobody should.

use super::world::*;
use gpu_dra_engine::WorkloadStatus;

/// The profile that the selector gets on an empty A100, or the reason why it gets none.
fn outcome(expression: &str) -> String {
    let mut world = World::new(&[true]);
    world.new_pod("p", exactly(&[from(MIG, &[&expression.replace('$', OURS)])]));
    match world.advisor().status(&WorkloadId::Pod(key("p"))) {
        WorkloadStatus::Fits(placed) => placed.devices[0].1.slices()[0].profile.clone(),
        WorkloadStatus::Stuck(cause) => {
            assert!(cause.message.len() < 1024 && !cause.message.contains('\n'), "{cause:?}");
            cause.reason.name().into()
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_forms_of_kubernetes_cel_are_understood() {
    for (expression, expected) in [
        ("true", "1g.10gb"),
        (r"[1, 2].map(x, x).size() == 2 && $.brand.matches('\\w+')", "1g.10gb"),
        (&[r"$.brand.matches('\\w+')"; 3].join(" && "), "1g.10gb"),
        (r"$.profile.find('\\d+gb') == '40gb' && $.brand.matches('^\\pL+')", "3g.40gb"),
        (
            "quantity('-1.5m').isLessThan(quantity('1Ei')) && quantity('1e3') == quantity('1k')",
            "1g.10gb",
        ),
        ("'2g.20gb' == $['profile']", "2g.20gb"),
        ("$.profile in ['7g.80gb', '3g.40gb']", "3g.40gb"),
        ("['4g', '7g'].exists(it, $.profile.startsWith(it))", "4g.40gb"),
        ("$.exists(name, name == 'parentUUID' && $[name] == 'n1-0')", "1g.10gb"),
        ("$.productName.lowerAscii().matches('^.*a100')", "1g.10gb"),
        ("cel.bind(it, $, it.index == 0 && it.profile == '4g.40gb')", "4g.40gb"),
        ("cel.bind(it, $, it.index == 0 && it.profile == '5g.50gb')", "UnknownProfile"),
        ("device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('10Gi'))", "2g.20gb"),
        ("device.capacity['gpu.nvidia.com'].memory == quantity('81920Mi')", "7g.80gb"),
        ("$.driverVersion.compareTo(semver('535.104.5')) == 0", "1g.10gb"),
        (
            "$.cudaComputeCapability == semver('8.0.0') && $.cudaDriverVersion.major() == 12",
            "1g.10gb",
        ),
        ("$.cudaComputeCapability.isGreaterThan(semver('8.0.0'))", "SelectorMatchesNothing"),
        ("has($.uuid) && $.uuid == 'MIG-1'", "SelectorMatchesNothing"),
        ("$.?numaNode.orValue(3) == 3", "1g.10gb"),
        ("!('model' in device.attributes['other.example.com'])", "1g.10gb"),
        ("$.uuid == 'MIG-1'", "InvalidParameters"),
    ] {
        assert_eq!(outcome(expression), expected, "{expression}");
    }
}

#[test]
fn an_expression_that_is_broken_or_too_costly_is_named_as_such() {
    let nested = |open: &str, close: &str, depth| {
        format!("{}true{}", open.repeat(depth), close.repeat(depth))
    };
    let loops = nested("[1, 2, 3, 4, 5, 6, 7, 8, 9].all(x, ", ")", 12);
    let doubling = format!("cel.bind(s, 'ab', {})", nested("cel.bind(s, s + s + s + s, ", ")", 20));
    for expression in [
        "",
        "$.profile ==",
        "'\\u{0}",
        "$.profile",
        "$.index + 'a' == 1",
        "1 / 0 == 1",
        "Foo{a: 1} == 1",
        "nothing == 1",
        "$.profile.matches('(')",
        "lists.range(1000000000).size() > 0",
        &nested("(", ")", 5000),
        &nested("[", "]", 40),
        &format!("{}1 > 0", "1+".repeat(5000)),
        &format!("device{}", ".a".repeat(5000)),
        &"true || ".repeat(5000),
        &format!("[{}1].map(x, x).size() > 0", "1,".repeat(500)),
        &[r"$.productName.matches('(?i)\\pL{200}|A')"; 8].join(" && "),
        "$.productName.matches('((a{1000}){1000}){1000}')",
        r"$.productName.matches('(?iu)\\w')",
        "device.capacity['gpu.nvidia.com'].memory.isLessThan(quantity('1e9999'))",
        "device.capacity['gpu.nvidia.com'].memory.isLessThan(quantity('1e-9999'))",
        "quantity('1e38').add(quantity('1e38')).sign() == 1",
        &loops,
        &doubling,
    ] {
        assert_eq!(outcome(expression), "SelectorNotUnderstood", "{expression:.80}");
    }
}

#[test]
fn a_selector_is_judged_anew_when_the_hardware_changes() {
    let mut world = World::new(&[false]);
    world.waiting_pod("p", exactly(&[from(GPU, &[&format!("{OURS}.brand == 'Tesla'")])]));
    world.tenant("gpu-0");
    world.wait(2.0);
    world.report_gpu(0, json!({"brand": "Tesla"}));
    world.wait(2.0);
    assert_eq!(world.reasons("p"), ["SelectorMatchesNothing", "Full"]);
}
