//! Makes a node's GPUs match its ledger and hands them to the kubelet.
//!
//! The library decides. `executor` carries its steps out, with `host` for all that is on the node.

mod cdi_hook;
mod executor;
mod host;
mod inspect;
mod options;
mod selftest;

use anyhow::Context;
use clap::Parser;
use gpu_dra_daemon::{init_logging, one_line};

use options::{Command, Options};

fn main() {
    let options = Options::parse();
    let result = match &options.command {
        Some(Command::Inspect { output }) => {
            init_logging(options.daemon.log_format, "warn");
            inspect::run(&options, *output)
        }
        Some(Command::Selftest(arguments)) => selftest::run(&options, arguments),
        Some(Command::CdiHook(arguments)) => cdi_hook::run(arguments),
        None => {
            init_logging(options.daemon.log_format, "info,kube=error");
            run(&options)
        }
    };
    if let Err(error) = &result {
        eprintln!("error: {}", one_line(&gpu_dra_crds::describe_error(&**error)));
    }
    std::process::exit(result.is_err().into());
}

fn run(options: &Options) -> anyhow::Result<()> {
    let node = options.node_name.as_deref().filter(|name| !name.is_empty());
    let node = node.context("the node's name is missing; set NODE_NAME or --node-name")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(executor::run(options, node));
    // A hung NVML call must not hold up the exit.
    runtime.shutdown_background();
    result
}
