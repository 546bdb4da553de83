//! `kubectl gpu layout`.

mod free;
#[cfg(test)]
mod tests;
mod verdict;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gpu_dra_crds::NodeAllocationState;
use gpu_dra_layout::Layouts;
use kube::{Client, ResourceExt};

use crate::connect::{node_states, unknown_node};
use crate::files::text_of;
use crate::{Answer, output};
use verdict::Verdicts;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say what each node's agent would do with a config, and draw the result. Nothing is changed
    Check {
        /// A mig-parted config, or a manifest with ConfigMaps that hold some; - is standard input
        file: PathBuf,
        /// The config to check [default: every one in the file]
        config: Option<String>,
        /// Check only these nodes
        #[arg(long = "node", value_name = "NODE", value_delimiter = ',')]
        nodes: Vec<String>,
        #[command(flatten)]
        output: output::Options,
    },
    /// Print a node's present layout in mig-parted's format
    Export {
        node: String,
        /// What to call the config
        #[arg(long, default_value = "current")]
        name: String,
    },
    /// Destroy the instances that a layout has left on a node, each as soon as it is idle
    Free { node: String },
}

/// A fault in the file is reported even where no cluster can be reached.
pub async fn run(client: impl Future<Output = Result<Client>>, command: Command) -> Result<Answer> {
    match command {
        Command::Check { file, config, nodes, output } => {
            let found = text_of(&file).and_then(|text| Ok(Layouts::find_all(&text)?));
            let found = found.with_context(|| format!("cannot read {file:?}"))?;
            let states = chosen(&client.await?, &nodes).await?;
            let verdicts = Verdicts::of(&found, config.as_deref(), &states);
            output.print(&verdicts, |style| verdicts.text(style))?;
            Ok(verdicts.all_accept().into())
        }
        Command::Export { node, name } => {
            let states = chosen(&client.await?, std::slice::from_ref(&node)).await?;
            let status = states.iter().map(|it| &it.status).find(|it| it.gpus().next().is_some());
            let status = status.with_context(|| {
                format!("node {node} reports no GPU; `kubectl gpu status {node}` says why")
            })?;
            output::print(&gpu_dra_layout::export(status, &name))?;
            Ok(Answer::Yes)
        }
        Command::Free { node } => {
            let client = client.await?;
            let states = chosen(&client, std::slice::from_ref(&node)).await?;
            free::run(client, &node, &states).await.map(|()| Answer::Yes)
        }
    }
}

/// These nodes, or else all. There is at least one.
async fn chosen(client: &Client, names: &[String]) -> Result<Vec<NodeAllocationState>> {
    let mut states = node_states(client).await?;
    states.retain(|state| names.is_empty() || names.contains(&state.name_any()));
    if let Some(name) = names.iter().find(|name| states.iter().all(|it| it.name_any() != **name)) {
        return Err(unknown_node(name));
    }
    ensure!(!states.is_empty(), "no node has reported its GPUs; `kubectl gpu doctor` says why");
    states.sort_by_key(ResourceExt::name_any);
    Ok(states)
}
