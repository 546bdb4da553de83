use std::fs;
use std::path::Path;
use std::process::Command;

use crate::run;

const PROGRAMS: [&str; 3] = ["gpu-dra-controller", "gpu-dra-agent", "kubectl-gpu"];

/// Commits the working tree to a new repository. The same tree gives the same commit.
fn snapshot(repository: &Path) {
    let _ = fs::remove_dir_all(repository);
    fs::create_dir_all(repository).unwrap();
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        for role in ["AUTHOR", "COMMITTER"] {
            for (field, value) in [("NAME", "test"), ("EMAIL", "test"), ("DATE", "@0 +0000")] {
                git.env(format!("GIT_{role}_{field}"), value);
            }
        }
        git.env("GIT_DIR", repository.join(".git")).env("GIT_WORK_TREE", dist::checkout());
        run(git.current_dir(dist::checkout()).args(arguments));
    };
    git(&["init"]);
    git(&["add", "--all"]);
    git(&["commit", "--message=The working tree"]);
    git(&["config", "--unset", "core.worktree"]);
}

/// This is also the one build of each program with only its own features: the workspace's builds
/// unify them.
#[test]
#[ignore = "slow"]
fn cargo_installs_all_three_programs_from_git_outside_the_checkout() {
    // At a fixed path, so that Cargo's cache keeps one clone of it and not one for each run.
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let repository = scratch.join("snapshot");
    snapshot(&repository);

    let outside = tempfile::tempdir().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(&outside).args(["install", "--locked", "--debug", "--root=installed"]);
    cargo.arg(format!("--git=file://{}", repository.display())).args(PROGRAMS);
    // Compiled dependencies are shared. The programs are not, or the tests' own would be replaced.
    cargo.env("CARGO_BUILD_BUILD_DIR", scratch.parent().unwrap()).arg("--target-dir=target");
    // `cargo test` set these, and some build scripts run again when they change.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| name.to_string_lossy().starts_with(it))
        {
            cargo.env_remove(name);
        }
    }
    run(&mut cargo);

    for name in PROGRAMS {
        let mut program = Command::new(outside.path().join("installed/bin").join(name));
        let version = run(program.current_dir(&outside).env_clear().arg("--version"));
        assert_eq!(version.trim(), format!("{name} {}", dist::VERSION));
    }
}
