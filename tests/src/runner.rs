//! Runs scenarios on a few clusters side by side. Each cluster serves one scenario after another.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use futures::FutureExt;

use crate::scenario::Shape;
use crate::{Scenario, Site, Unavailable, Version, World};

/// For a whole scenario, in case it hangs outside a wait. The upgrade first builds the release, which
/// alone takes a quarter of an hour on two busy cores.
const LIMIT: Duration = Duration::from_secs(30 * 60);
/// Starting a cluster costs as much as a few scenarios, so a second one of a shape needs this many
/// to be waiting.
const WORTH_A_CLUSTER: usize = 4;

/// End-to-end scenarios on real clusters.
#[derive(Parser)]
struct Options {
    /// Run the scenarios whose name contains one of these, quick or slow.
    filters: Vec<String>,
    /// Run the slow scenarios too.
    #[arg(long, alias = "include-ignored")]
    all: bool,
    /// Leave out the scenarios whose name contains this.
    #[arg(long)]
    skip: Vec<String>,
    /// Run only on this version, such as 1.30.
    #[arg(long)]
    kubernetes: Option<Version>,
    /// The most clusters that run at once.
    #[arg(long, alias = "test-threads", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// Print the names and run nothing.
    #[arg(long)]
    list: bool,
    #[arg(long, short, alias = "nocapture", hide = true)]
    quiet: bool,
}

#[derive(Default)]
struct Board {
    waiting: BTreeMap<Shape, VecDeque<Scenario>>,
    clusters: BTreeMap<Shape, usize>,
    total: usize,
    /// Those that only `--all` would add.
    slow: usize,
    passed: usize,
    skipped: usize,
    failed: Vec<String>,
}

/// The `main` of the scenario binary. Each topic is a name and its scenarios. `quick` has the full
/// names of those that run by default.
pub fn run(topics: Vec<(&str, Vec<Scenario>)>, quick: &[&str]) -> ExitCode {
    dev_cluster::run_helper_if_asked();
    let options = Options::parse();
    let board = match select(&topics, quick, &options) {
        Ok(board) => board,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    if options.list {
        board.waiting.values().flatten().for_each(|scenario| println!("{}", scenario.name));
        return ExitCode::SUCCESS;
    }
    println!("\nrunning {} scenarios", board.total);
    let runtime = tokio::runtime::Runtime::new().expect("threads can be started");
    let board = Mutex::new(board);
    std::thread::scope(|scope| {
        for _ in 0..options.jobs {
            scope.spawn(|| runtime.block_on(work(&board)));
        }
    });
    let Board { passed, skipped, failed, slow, .. } = board.into_inner().expect("not poisoned");
    failed.iter().for_each(|name| println!("failed: {name}"));
    println!("\n{passed} passed, {} failed, {skipped} skipped, {slow} left to --all", failed.len());
    if failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn select(topics: &[(&str, Vec<Scenario>)], quick: &[&str], options: &Options) -> Result<Board> {
    let mut board = Board::default();
    let mut unmet = BTreeSet::from_iter(quick.iter().copied());
    for (topic, scenario) in
        topics.iter().flat_map(|(topic, all)| all.iter().map(move |scenario| (topic, scenario)))
    {
        for shape in scenario.stage.shapes() {
            let is_stock = shape == Shape::stock(shape.kubelets);
            let name = format!(
                "{topic}::{}@{}{}",
                scenario.name,
                shape.version,
                if is_stock { "-controller" } else { "" }
            );
            let matches =
                |patterns: &[String]| patterns.iter().any(|pattern| name.contains(pattern));
            let is_quick = unmet.remove(name.as_str());
            let is_named = matches(&options.filters);
            let is_wanted = (is_named || options.filters.is_empty())
                && !matches(&options.skip)
                && options.kubernetes.is_none_or(|version| version == shape.version);
            if is_wanted && (is_quick || is_named || options.all) {
                board
                    .waiting
                    .entry(shape)
                    .or_default()
                    .push_back(Scenario { name, ..scenario.clone() });
                board.total += 1;
            } else if is_wanted {
                board.slow += 1;
            }
        }
    }
    ensure!(unmet.is_empty(), "tests/scenarios/quick.rs lists unknown scenarios: {unmet:?}");
    Ok(board)
}

impl Board {
    /// Picks the shape whose clusters have the most left to do.
    fn next_shape(&mut self) -> Option<Shape> {
        let load = |(shape, waiting): (&Shape, &VecDeque<Scenario>)| {
            let clusters = self.clusters.get(shape).copied().unwrap_or_default();
            (waiting.len() > clusters * WORTH_A_CLUSTER)
                .then(|| (clusters == 0, waiting.len() / (clusters + 1), *shape))
        };
        let (.., shape) = self.waiting.iter().filter_map(load).max()?;
        *self.clusters.entry(shape).or_default() += 1;
        Some(shape)
    }

    fn record(&mut self, name: &str, took: Duration, result: Result<()>) {
        let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
        let verdict = match result {
            Ok(()) => {
                self.passed += 1;
                format!("ok ({:.1} s)", took.as_secs_f32())
            }
            Err(error) if error.is::<Unavailable>() && !in_ci => {
                self.skipped += 1;
                format!("skipped: {error:#}")
            }
            Err(error) => {
                self.failed.push(name.to_owned());
                let note =
                    if error.is::<Unavailable>() { " (in CI, a skip is a failure)" } else { "" };
                format!("FAILED{note}\n{error:#}\n")
            }
        };
        println!(
            "[{}/{}] {name} ... {verdict}",
            self.passed + self.skipped + self.failed.len(),
            self.total
        );
    }
}

async fn work(shared: &Mutex<Board>) {
    let board = || shared.lock().expect("not poisoned");
    let next_shape = || board().next_shape();
    while let Some(shape) = next_shape() {
        let mut site = None;
        let next_scenario = || board().waiting.get_mut(&shape)?.pop_front();
        while let Some(scenario) = next_scenario() {
            let entered = enter(&mut site, shape).await;
            let started = Instant::now();
            let (result, reusable) = match entered {
                Ok(world) => (play(&scenario, &world).await, !world.is_spoiled()),
                Err(error) => (Err(error.context("cannot set up its cluster")), false),
            };
            board().record(&scenario.name, started.elapsed(), result);
            if !reusable {
                stop(site.take(), shared).await;
            }
        }
        stop(site, shared).await;
    }
}

async fn stop(site: Option<Arc<Site>>, board: &Mutex<Board>) {
    if let Some(site) = site
        && let Err(error) = site.cluster.stop().await
    {
        board.lock().expect("not poisoned").failed.push(format!("{error:#}"));
    }
}

/// Resets the cluster of the previous scenario, or starts one.
async fn enter(site: &mut Option<Arc<Site>>, shape: Shape) -> Result<World> {
    let site = match site {
        Some(used) => {
            used.reset().await.context("cannot undo the previous scenario")?;
            used
        }
        None => site.insert(Arc::new(Site::start_shaped(shape).await?)),
    };
    World::new(site.clone()).await
}

async fn play(scenario: &Scenario, world: &World) -> Result<()> {
    let body = AssertUnwindSafe((scenario.body)(world.clone())).catch_unwind();
    let mut result = match tokio::time::timeout(LIMIT, body).await {
        Ok(Ok(result)) => result,
        Ok(Err(panic)) => {
            let message = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref().copied());
            Err(anyhow!("{}", message.unwrap_or("the scenario panicked")))
        }
        Err(_) => Err(anyhow!("the scenario took more than {} s", LIMIT.as_secs())),
    };
    if result.is_ok() {
        result = world.finish().await;
    }
    let result = match result {
        Err(error) if !error.is::<Unavailable>() => {
            let report = world.post_mortem(&scenario.name).await;
            Err(anyhow!("{error:#}\n{report}"))
        }
        other => other,
    };
    let conduct = world.finish().await;
    result.map_err(|error| match conduct {
        Err(misconduct) => error.context(misconduct),
        Ok(()) => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names that would run, and how many are left to `--all`.
    fn selected(quick: &str, arguments: &[&str]) -> Result<(String, usize)> {
        let scenario = |name| Scenario::new(name, crate::Stage::Kubelets, async |_| Ok(()));
        let topics = [("t", vec![scenario("brief"), scenario("long")])];
        let board = select(&topics, &[quick], &Options::parse_from([&[""], arguments].concat()))?;
        let names: Vec<_> = board.waiting.values().flatten().map(|it| &*it.name).collect();
        Ok((names.join(" "), board.slow))
    }

    #[test]
    fn a_scenario_is_slow_unless_listed_and_runs_with_all_or_by_name() {
        for (arguments, names, slow) in [
            (&[][..], "t::brief@1.30", 1),
            (&["--all"], "t::brief@1.30 t::long@1.30", 0),
            (&["--include-ignored"], "t::brief@1.30 t::long@1.30", 0),
            (&["long"], "t::long@1.30", 0),
        ] {
            assert_eq!(selected("t::brief@1.30", arguments).unwrap(), (names.to_owned(), slow));
        }
    }

    #[test]
    fn a_quick_name_that_no_scenario_has_is_an_error() {
        let error = selected("t::renamed@1.30", &["long"]).unwrap_err();
        assert!(error.to_string().contains("t::renamed@1.30"), "{error}");
    }
}
