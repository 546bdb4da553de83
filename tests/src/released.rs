//! The last release: its programs, and what they stored and printed. `tests/released` keeps that.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use dev_cluster::output;
use dev_cluster::tools::Sources;
use nvml_sim::Machine;
use serde_json::Value;

use crate::daemon::{AGENT, CONTROLLER, PLUGIN};
use crate::manifests::repository;
use crate::{Unavailable, Version, site};

pub const COMMIT: &str = "53efbe2";
pub const PROGRAMS: [&str; 3] = [CONTROLLER, AGENT, PLUGIN];

/// Flags that the harness gives to an agent, and that are newer than the release.
const NEWER_FLAGS: [&str; 1] = ["--hook-root"];

/// Whose programs and manifests a test uses.
#[derive(Clone, Debug)]
pub enum Build {
    Present,
    /// Its folder in the cache, with `source` and `bin`.
    Released(PathBuf),
}

impl Build {
    /// Builds the release unless the cache has it. Without its commit, it is [`Unavailable`].
    pub fn released() -> Result<Self> {
        let name = format!("release-{COMMIT}");
        Sources::from_environment()?.built(&name, |dir| compile(&name, dir)).map(Self::Released)
    }

    /// The present build, or the release while its data is being recorded.
    pub fn under_test() -> Result<Self> {
        if is_recording() { Self::released() } else { Ok(Self::Present) }
    }

    /// A command for one of [`PROGRAMS`]. An agent is also told the hardware that it will run on.
    pub fn command(&self, program: &str, machine: Option<&Machine>) -> Result<Command> {
        let Self::Released(dir) = self else { return Ok(Command::new(site::program(program)?)) };
        let mut command = Command::new(dir.join("bin").join(program));
        // The released agent starts only with the driver's libraries on its loader's path.
        command.envs(machine.map(|it| ("LD_LIBRARY_PATH", it.library().with_file_name(""))));
        Ok(command)
    }

    /// The CRDs, roles, policies and classes that it installs on this version.
    pub fn manifests(&self, version: Version) -> Result<Vec<Value>> {
        match self {
            Self::Present => site::installed(repository(), version, true),
            Self::Released(dir) => site::installed(&dir.join("source"), version, true),
        }
    }

    pub(crate) fn has_flag(&self, flag: &OsStr) -> bool {
        matches!(self, Self::Present) || NEWER_FLAGS.iter().all(|newer| flag != *newer)
    }
}

fn compile(name: &str, dir: &Path) -> Result<()> {
    let git = || {
        let mut git = Command::new("git");
        git.current_dir(repository());
        git
    };
    if output(git().args(["cat-file", "-e", &format!("{COMMIT}^{{commit}}")])).is_err() {
        let cause = format!("this checkout lacks commit {COMMIT}; try `git fetch --unshallow`");
        return Err(Unavailable(cause).into());
    }
    let (archive, source, bin) = (dir.join("source.tar"), dir.join("source"), dir.join("bin"));
    [&source, &bin].into_iter().try_for_each(fs::create_dir_all)?;
    output(git().args(["archive", "--output"]).arg(&archive).arg(COMMIT))?;
    output(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&source))?;
    fs::remove_file(archive)?;

    // It lies outside the cache, so that a build that was interrupted goes on where it stopped.
    let target = repository().join("target/tmp").join(name);
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(&source).args(["build", "--locked", "--workspace"]);
    // With an example among the targets, dependencies get the features they have in tests.
    cargo.arg("--example=write-crds").args(PROGRAMS.map(|program| format!("--bin={program}")));
    output(cargo.arg("--target-dir").arg(&target))?;
    for program in PROGRAMS {
        fs::copy(target.join("debug").join(program), bin.join(program))?;
    }
    Ok(fs::remove_dir_all(target)?)
}

/// Whether tests are to write the release's data anew, from its own programs.
pub fn is_recording() -> bool {
    env::var_os("RECORD_RELEASE").is_some_and(|value| value == "1")
}

/// Where a file of the release's data lies.
pub fn path(file: &str) -> PathBuf {
    repository().join("tests/released").join(COMMIT).join(file)
}

pub fn read(file: &str) -> Result<String> {
    fs::read_to_string(path(file)).with_context(|| format!("cannot read the release's {file}"))
}

pub fn read_json(file: &str) -> Result<Value> {
    serde_json::from_str(&read(file)?).with_context(|| format!("the release's {file} is not JSON"))
}

/// Keeps `text` as the release's, but only while recording.
pub fn record(file: &str, text: &str) -> Result<()> {
    if is_recording() {
        fs::create_dir_all(path(file).with_file_name(""))?;
        fs::write(path(file), format!("{}\n", text.trim_end()))?;
    }
    Ok(())
}

/// Fails unless `present` has every line of the release's `file`.
pub fn check_lines(file: &str, present: &BTreeSet<String>) -> Result<()> {
    let released = read(file)?;
    ensure!(!released.trim().is_empty(), "the release's {file} is empty");
    let gone: Vec<_> = released.lines().filter(|line| !present.contains(*line)).collect();
    ensure!(gone.is_empty(), "these of the release's {file} are gone: {gone:#?}");
    Ok(())
}

/// Fails unless `present` has all of `released`, with the same values. It may have more fields.
pub fn check_whole(released: &Value, present: &Value) -> Result<()> {
    match (released, present) {
        (Value::Object(fields), Value::Object(found)) => {
            fields.iter().try_for_each(|(key, old)| {
                let new = found.get(key).with_context(|| format!("{key} is lost"))?;
                check_whole(old, new).with_context(|| format!("in {key}"))
            })
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).try_for_each(|(old, new)| check_whole(old, new))
        }
        _ => {
            ensure!(released == present, "{released} has become {present}");
            Ok(())
        }
    }
}

/// Fails unless `present` has every field of `released`, with a value of the same type. Fields that
/// scripts compare with a fixed word must also still have that word.
pub fn check_fields(released: &Value, present: &Value) -> Result<()> {
    let (released, present) = (fields("", released), fields("", present));
    let gone: Vec<_> = released.difference(&present).collect();
    ensure!(gone.is_empty(), "these fields are gone: {gone:#?}");
    Ok(())
}

fn fields(path: &str, value: &Value) -> BTreeSet<String> {
    const FIXED: [&str; 7] = ["version", "kind", "state", "result", "outcome", "reason", "check"];
    let typed = |name: &str| BTreeSet::from([format!("{path}: {name}")]);
    let mut found = match value {
        Value::Null => BTreeSet::new(),
        Value::Object(members) => members
            .iter()
            .flat_map(|(key, value)| fields(&format!("{path}.{key}"), value))
            .collect(),
        Value::Array(items) => {
            items.iter().flat_map(|item| fields(&format!("{path}[]"), item)).collect()
        }
        _ if path.rsplit('.').next().is_some_and(|key| FIXED.contains(&key)) => {
            typed(&value.to_string())
        }
        Value::Bool(_) => typed("boolean"),
        Value::Number(_) => typed("number"),
        Value::String(_) => typed("string"),
    };
    found.insert(path.to_owned());
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stored_thing_may_gain_a_field_but_not_lose_or_change_one() {
        let released = json!({"claims": [{"start": 2, "lent": null}]});
        let check = |claims| check_whole(&released, &json!({"claims": claims})).is_ok();
        assert!(check(json!([{"start": 2, "lent": null, "new": 1}])));
        assert!(!check(json!([{"start": 2}])));
        assert!(!check(json!([{"start": 3, "lent": null}])));
        assert!(!check(json!([])));
    }

    #[test]
    fn output_may_change_its_values_but_not_its_fields_types_or_fixed_words() {
        let released = json!([{"used": 1, "state": "Claimed", "note": null}]);
        let check = |item| check_fields(&released, &json!([item])).is_ok();
        assert!(check(json!({"used": 2, "state": "Claimed", "note": "any", "new": 1})));
        assert!(!check(json!({"used": 1, "state": "Claimed"})));
        assert!(!check(json!({"used": "1", "state": "Claimed", "note": null})));
        assert!(!check(json!({"used": 1, "state": "Taken", "note": null})));
    }
}
