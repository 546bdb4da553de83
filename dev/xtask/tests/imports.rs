//! Arrows point one way, between crates and between modules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

type Graph = BTreeMap<String, BTreeSet<String>>;

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path()).collect()
}

fn dependencies(folder: &str) -> Vec<String> {
    let manifest = fs::read_to_string(repository().join(folder).join("Cargo.toml")).unwrap();
    let section = manifest.split("[dependencies]").nth(1).unwrap().split("\n[").next().unwrap();
    section.lines().filter_map(|line| Some(line.split_once('.')?.0.into())).collect()
}

#[test]
fn crates_depend_only_on_those_below_them() {
    let ours = |folder| {
        Vec::from_iter(
            dependencies(folder)
                .iter()
                .filter_map(|it| it.strip_prefix("gpu-dra-"))
                .map(String::from),
        )
    };
    assert_eq!(ours("crds"), [""; 0]);
    assert_eq!(ours("crates/engine"), ["crds", "model", "planner"]);
    assert!(!dependencies("crates/engine").iter().any(|it| it == "kube" || it == "tokio"));
    assert!(ours("cli").contains(&"engine".into()) && !ours("cli").contains(&"controller".into()));
}

/// The text of a module and of those inside it, tests aside, each with how deep it lies.
fn sources(module: &Path, depth: usize) -> Vec<(usize, String)> {
    let own = [module.with_extension("rs"), module.join("mod.rs")].map(fs::read_to_string);
    let own = own
        .into_iter()
        .flatten()
        .map(|it| (depth, it.split("#[cfg(test)]").next().unwrap().into()));
    own.chain(children(module).into_iter().flat_map(|it| sources(&module.join(it), depth + 1)))
        .collect()
}

fn children(folder: &Path) -> BTreeSet<String> {
    let names =
        entries(folder).into_iter().map(|it| it.file_stem().unwrap().to_str().unwrap().to_owned());
    names.filter(|it| !["lib", "main", "mod", "tests"].contains(&it.as_str())).collect()
}

/// Which of the modules in this folder, whose path is `parent`, name which others.
fn imports(folder: &Path, parent: &str) -> Graph {
    let siblings = children(folder);
    let named_by = |module: &String| {
        let names = |other: &&String| {
            sources(&folder.join(module), 1).iter().any(|(depth, text)| {
                let relative = format!("{}{other}::", "super::".repeat(*depth));
                let is_relative =
                    text.match_indices(&relative).any(|(at, _)| !text[..at].ends_with("::"));
                is_relative || text.contains(&format!("{parent}::{other}::"))
            })
        };
        siblings.iter().filter(|it| *it != module).filter(names).cloned().collect()
    };
    siblings.iter().map(|module| (module.clone(), named_by(module))).collect()
}

/// What is left once every module that needs no other has been taken away, again and again.
fn circles(mut graph: Graph) -> Graph {
    while let Some(free) = graph.iter().find(|(_, needs)| needs.is_empty()).map(|it| it.0.clone()) {
        graph.remove(&free);
        graph.values_mut().for_each(|needs| _ = needs.remove(&free));
    }
    graph
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let engine = imports(&repository().join("crates/engine/src"), "crate");
    assert!(engine["explain"].contains("assign") && engine["assign"].contains("queue"));
    let mut broken = engine.clone();
    broken.get_mut("queue").unwrap().insert("explain".into());
    assert!(circles(broken).contains_key("assign"));

    let crates = ["cli", "controller", "crds", "node-agent"].map(|it| repository().join(it));
    let crates = crates.into_iter().chain(entries(&repository().join("crates")));
    let mut folders = Vec::from_iter(crates.map(|it| (it.join("src"), "crate".to_owned())));
    let mut found = BTreeMap::new();
    while let Some((folder, path)) = folders.pop() {
        folders
            .extend(children(&folder).iter().map(|it| (folder.join(it), format!("{path}::{it}"))));
        found.extend(
            Some((folder.clone(), circles(imports(&folder, &path)))).filter(|it| !it.1.is_empty()),
        );
    }
    assert!(found.is_empty(), "{found:#?}");
}
