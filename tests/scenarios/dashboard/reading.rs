//! Finding things on the page, and reading them on any screen.

use futures::future::try_join_all;
use gpu_dra_e2e::{manifests, prelude::*};

use super::browser::Browser;
use super::{LIT, open, with_fault};

pub fn scenarios() -> Vec<Scenario> {
    scenarios![
        ControlPlane130:
            a_nodes_page_lists_compute_instances_and_breaks_no_word_on_a_phone,
            a_bound_pod_is_found_by_name_and_counts_on_a_failed_gpu,
            plain_words_find_what_they_say_and_back_returns_to_each_search,
            pending_pods_come_first_in_a_search_and_open_in_full;
        V1ControlPlane: a_bound_pod_is_found_by_name_and_counts_on_a_failed_gpu,
    ]
}

/// Whether the first that `selector` selects can be seen whole without scrolling.
async fn is_in_sight(browser: &Browser, selector: &str) -> Result<bool> {
    let seen = "(box => box.top >= 0 && box.bottom <= innerHeight)(all[0].getBoundingClientRect())";
    Ok(browser.read(selector, seen).await? == true)
}

async fn a_nodes_page_lists_compute_instances_and_breaks_no_word_on_a_phone(
    world: &World,
) -> Result<()> {
    let agent = world.start_agent("a", &Spec::new().mig_gpus(2, models::A100_SXM4_80GB)).await?;
    world.add_node("b", &Spec::new().gpus(1, models::T4)).await?;
    world.start_controller(&[]).await?;
    let example = manifests::repository().join("manifests/examples/sharing/compute-instances.yaml");
    world.apply_all(manifests::read(example)?).await?;
    world.bound("pipeline").await?;
    let made = world.until("both compute instances", async || {
        let parts = agent.machine().instances()?.into_iter().flat_map(|it| it.compute_instances);
        let uuids = Vec::from_iter(parts.map(|it| it.uuid));
        ensure!(uuids.len() == 2, "there are {uuids:?}");
        Ok(uuids)
    });
    let uuids = made.await?;

    let (.., browser) = open(world).await?;
    browser.click(".node h3 a").await?;
    browser.has_title("Node a · gpu-dra").await?;
    let part = |profile, claim| {
        format!("{profile}.3g.40gb compute instance {}/pipeline-{claim}-", world.namespace())
    };
    let parts = [part("2c", "large"), part("1c", "small")];
    browser.shows("tr:has(.part)", &parts.each_ref().map(String::as_str)).await?;
    browser.shows("tr:has(.part)", &["pod pipeline MIG-"; 2]).await?;
    browser.screenshot("dashboard-node").await?;

    browser.resize(360, 740).await?;
    browser.screenshot("dashboard-node-narrow").await?;
    let broken = r"all.flatMap(it => [...it.childNodes]).filter(it => it instanceof Text)
        .flatMap(text => [...text.data.matchAll(/\S+/g)].filter(word => {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }).map(word => word[0]))";
    assert_eq!(browser.read(".node .rows *", broken).await?, json!([]));
    assert_eq!(browser.read("html", "all[0].scrollWidth - all[0].clientWidth").await?, 0);

    for uuid in uuids {
        browser.type_in("#search", &uuid).await?;
        browser.has_title(&format!("Search: {uuid} · gpu-dra")).await?;
        browser.shows(LIT, &["3g.40gb"]).await?;
        browser.shows(".node .rows", &[&uuid]).await?;
    }
    Ok(())
}

async fn a_bound_pod_is_found_by_name_and_counts_on_a_failed_gpu(world: &World) -> Result<()> {
    let hardware = Spec::new().mig_gpus(1, models::A30).gpus(1, models::T4);
    let agent = world.start_agent("a", &hardware).await?;
    world.start_controller(&[]).await?;
    // Its claim's name does not give it away.
    let shared = if world.is_v1() {
        v1::claim("shared").gpu("gpu").into()
    } else {
        Value::from(claim("shared"))
    };
    world.create(shared).await?;
    world.create(world.pod("trainer").claim("gpu", "shared")).await?;
    world.mig_pod("server", &["2g.12gb"]).await?;
    tokio::try_join!(world.bound("trainer"), world.bound("server"))?;

    let (.., browser) = open(world).await?;
    browser.type_in("#search", "trainer").await?;
    browser.shows(LIT, &["/shared"]).await?;
    browser.shows(".node .rows tbody tr", &["/shared pod trainer"]).await?;

    (0..2).try_for_each(|gpu| agent.machine().raise_xid(gpu, 48, None))?;
    browser.open_search("").await?;
    browser.shows(".node p.bad", &["GPU 0: XID 48", "GPU 1: XID 48"]).await?;
    let in_use = "all.filter(it => it.cells[3].innerText != '0')
        .map(it => [0, 2, 3].map(cell => it.cells[cell].innerText).join(' | '))";
    let expected = ["2g.12gb | 0 of 0 | 1", "whole GPU | 0 of 0 | 1"];
    assert_eq!(browser.read("#capacity tbody tr", in_use).await?, json!(expected));
    Ok(())
}

async fn plain_words_find_what_they_say_and_back_returns_to_each_search(
    world: &World,
) -> Result<()> {
    let xid = "XID 48 at 2026-03-04T05:06:07Z; it returns when a recheck finds it healthy";
    let cordon = "it is cordoned; `kubectl gpu uncordon n2 0` brings it back";
    world.add_node_reporting(node("n10"), &with_fault("n10", "Xid", xid)).await?;
    world.add_node_reporting(node("n2"), &with_fault("n2", "Cordoned", cordon)).await?;
    let (hardware, down) =
        (Spec::new().gpus(2, models::T4), json!([{"type": "Ready", "status": "False"}]));
    world.add_node("n1", &hardware).await?;
    world.add_node(node("n3").with(json!({"status": {"conditions": down}})), &hardware).await?;

    let (.., browser) = open(world).await?;
    browser.shows(".node h3", &["n1", "n2", "n3", "n10"]).await?;
    browser.has_title("4 nodes, 0 pending pods · gpu-dra").await?;
    browser
        .shows(".node p", &["GPU 0: it is cordoned", "not ready", "at 2026-03-04 05:06:07 UTC;"])
        .await?;
    browser.shows(".node code", &["kubectl gpu uncordon n2 0", "kubectl describe node n3"]).await?;
    assert_eq!(browser.read("html", "all[0].outerHTML.includes('`')").await?, false);

    let searches = [
        ("unhealthy", &["n3", "n10"][..], 4),
        ("Cordoned", &["n2"], 1),
        ("healthy", &["n1", "n2"], 4),
        ("not ready", &["n3"], 2),
        ("ready", &["n1", "n2", "n10"], 6),
        ("free", &["n1", "n2", "n10"], 4),
        ("xid", &["n10"], 1),
    ];
    let shows = async |(search, nodes, cells): (&str, &[&str], usize)| {
        browser.has_title(&format!("Search: {search} · gpu-dra")).await?;
        assert_eq!(browser.texts(".node h3").await?, nodes, "{search}");
        assert_eq!(browser.texts(LIT).await?.len(), cells, "{search}");
        assert_eq!(browser.read("#search", "all[0].value").await?, search);
        anyhow::Ok(())
    };
    for search in searches {
        browser.type_in("#search", search.0).await?;
        shows(search).await?;
    }
    browser.click(".node h3 a").await?;
    browser.has_title("Node n10 · gpu-dra").await?;
    for search in searches.into_iter().rev() {
        browser.back_to(search.0).await?;
        shows(search).await?;
    }
    browser.back_to("").await?;
    browser.has_title("4 nodes, 0 pending pods · gpu-dra").await?;
    assert_eq!(browser.complaints().await?, json!([]));
    Ok(())
}

async fn pending_pods_come_first_in_a_search_and_open_in_full(world: &World) -> Result<()> {
    // Each model adds its profiles to the table of capacity, which is then longer than a screen.
    let all = [models::A30, models::A100_PCIE_40GB, models::A100_SXM4_80GB, models::H200];
    let hardware = all.into_iter().fold(Spec::new(), |spec, model| spec.mig_gpus(1, model));
    world.add_node("serve-node", &hardware).await?;
    world.start_controller(&[]).await?;
    let template = world.mig_template("1g.7gb").await?;
    let names = Vec::from_iter((10..45).map(|number| format!("serve-{number}")));
    try_join_all(names.iter().map(|name| world.create(pod(name).template("c0", &template))))
        .await?;

    let (.., browser) = open(world).await?;
    browser.shows("#pending .all", &["Open the list of all 35"]).await?;
    browser.click("#pending .all a").await?;
    browser.has_title("35 pending pods · gpu-dra").await?;
    let entries =
        Vec::from_iter(names.iter().map(|it| format!("UnknownProfile {}/{it}", world.namespace())));
    browser.shows("#pending li", &Vec::from_iter(entries.iter().map(String::as_str))).await?;
    browser.screenshot("dashboard-pending").await?;

    // What the reader unfolds stays so while the page changes.
    browser.click("#pending li:nth-child(2) summary").await?;
    world.delete_pod("serve-44").await?;
    browser.has_title("34 pending pods · gpu-dra").await?;
    browser.shows("#pending [open] p", &["no GPU offers profile 1g.7gb"; 2]).await?;

    for (width, height) in [(1280, 800), (360, 740)] {
        browser.resize(width, height).await?;
        browser.open_search("").await?;
        browser.read("html", "scrollTo(0, 9999)").await?;
        browser.type_in("#search", "serve-23").await?;
        browser.shows("#pending li", &["/serve-23"]).await?;
        assert!(is_in_sight(&browser, "#pending summary").await?, "at {width}");
        browser.shows("main section > p", &[]).await?;

        browser.type_in("#search", "serve-").await?;
        browser.shows("section.stack > .all", &["Also found: 34 pending pods"]).await?;
        browser.screenshot(&format!("dashboard-results-{width}")).await?;
        assert!(is_in_sight(&browser, ".node .map").await?, "at {width}");
        assert!(is_in_sight(&browser, ".all").await?, "at {width}");
    }
    browser.type_in("#search", "nowhere").await?;
    browser.shows("main section > p", &["No node and no pod matches"]).await
}
