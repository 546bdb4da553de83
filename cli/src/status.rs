//! `kubectl gpu status`.

pub mod report;
#[cfg(test)]
mod tests;
pub mod text;

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use backon::ExponentialBuilder;
use futures::StreamExt;
use gpu_dra_crds::NodeAllocationState;
use kube::core::DeserializeGuard;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep_until};

use crate::connect::{explain, node_states, readable, unknown_node};
use crate::output::{self, complain};
use report::Report;

/// Changes come in bursts, and are drawn together.
const GATHER: Duration = Duration::from_millis(200);
const WATCH_BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_max_delay(Duration::from_secs(1)).without_max_times();

#[derive(clap::Args)]
pub struct Options {
    /// Show only these nodes
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Print again whenever something changes
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    output: output::Options,
}

pub async fn run(client: Client, namespace: Option<String>, options: Options) -> Result<()> {
    let states = node_states(&client).await?;
    if let Some(missing) =
        options.nodes.iter().find(|node| states.iter().all(|state| state.name_any() != **node))
    {
        return Err(unknown_node(missing));
    }
    if states.is_empty() {
        complain("warning", "no node has reported its GPUs; `kubectl gpu doctor` says why");
    }
    let report = |mut states: Vec<NodeAllocationState>| {
        states
            .retain(|state| options.nodes.is_empty() || options.nodes.contains(&state.name_any()));
        let mut report = Report::of(states);
        namespace.iter().for_each(|namespace| report.keep_namespace(namespace));
        report
    };
    if options.watch {
        return watch(client, options.output, report).await;
    }
    let (had_nodes, report) = (!states.is_empty(), report(states));
    if let Some(namespace) = namespace.filter(|_| had_nodes && report.nodes.is_empty()) {
        complain(
            "warning",
            &format!("no claim of namespace {namespace} holds a GPU; -A shows all GPUs"),
        );
    }
    options.output.print(&report, |style| text::draw(&report, style))
}

/// Ends only when nobody reads any more.
async fn watch(
    client: Client,
    output: output::Options,
    report: impl Fn(Vec<NodeAllocationState>) -> Report,
) -> Result<()> {
    let api = Api::<DeserializeGuard<NodeAllocationState>>::all(client);
    let backoff = watcher::ExponentialBackoff::from(WATCH_BACKOFF);
    let mut events = watcher(api, watcher::Config::default()).backoff(backoff).boxed();
    let key = |state: &DeserializeGuard<NodeAllocationState>| (state.namespace(), state.name_any());
    let (mut states, mut listed) = (BTreeMap::new(), BTreeMap::new());
    let (mut shown, mut draw_at, mut is_cut_off) = (None, None, false);
    loop {
        let event = tokio::select! {
            Some(event) = events.next() => event,
            () = sleep_until(draw_at.unwrap_or_else(Instant::now)), if draw_at.is_some() => {
                draw_at = None;
                let report = report(states.values().flatten().cloned().collect());
                let text = output.render(&report, |style| text::draw(&report, style))?;
                if shown.as_ref() != Some(&text)
                    && write!(std::io::stdout(), "{}{text}", output.separator(shown.is_none())).is_err()
                {
                    return Ok(());
                }
                shown = Some(text);
                continue;
            }
        };
        let was_cut_off = std::mem::replace(&mut is_cut_off, event.is_err());
        match event {
            Ok(Event::Apply(state)) => drop(states.insert(key(&state), readable(state))),
            Ok(Event::Delete(state)) => drop(states.remove(&key(&state))),
            Ok(Event::InitDone) => states = std::mem::take(&mut listed),
            Ok(Event::InitApply(state)) => {
                listed.insert(key(&state), readable(state));
                continue;
            }
            Ok(Event::Init) => {
                (listed, is_cut_off) = (BTreeMap::new(), was_cut_off);
                continue;
            }
            Err(_) if was_cut_off => continue,
            Err(error) => {
                let cause = explain(&error);
                let stale = format!("this may be out of date until the watch is back: {cause}");
                complain("warning", &stale);
                continue;
            }
        }
        draw_at.get_or_insert(Instant::now() + GATHER);
    }
}
