//! Programs from Debian, unpacked without installing anything. Releases before trixie have a
//! containerd without CDI.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::process::output;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The mirror that this machine's apt uses, if it runs Debian 12 or later.
pub(super) fn mirror() -> Option<String> {
    let system = fs::read_to_string("/etc/os-release").ok()?;
    let field = |name| {
        system.lines().find_map(|line| line.strip_prefix(name)).map(|value| value.trim_matches('"'))
    };
    let codename = field("VERSION_CODENAME=")?;
    if field("ID=")? != "debian"
        || field("VERSION_ID=").is_some_and(|id| id.parse().is_ok_and(|id: u32| id < 12))
    {
        return None;
    }
    // This form works before the first `apt-get update`, too.
    let arguments =
        ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)"];
    let sources = output(Command::new("apt-get").args(arguments)).ok()?;
    let main = format!("{codename} main ");
    sources.lines().find_map(|line| line.strip_prefix(&main)).map(str::to_owned)
}

pub(super) fn programs(mirror: &str, packages: &[&str], dir: &Path) -> Result<()> {
    let root = dir.join("root");
    unpack(mirror, "trixie main", packages, &root)?;
    fs::rename(root.join("usr/bin"), dir.join("bin"))?;
    Ok(fs::remove_dir_all(root)?)
}

/// `section` is a release and a component, as in `sources.list`.
pub(super) fn unpack(mirror: &str, section: &str, packages: &[&str], dir: &Path) -> Result<()> {
    let apt = dir.join("apt");
    for folder in ["lists/partial", "cache", "no-parts", "download"] {
        fs::create_dir_all(apt.join(folder))?;
    }
    fs::write(apt.join("sources.list"), format!("deb [signed-by={KEYRING}] {mirror} {section}\n"))?;
    fs::write(apt.join("status"), "")?;
    for action in [&["update", "--error-on=any"][..], &[&["download"], packages].concat()] {
        let mut command = Command::new("apt-get");
        for (setting, path) in [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "no-parts"),
            ("State::Lists", "lists"),
            ("State::status", "status"),
            ("Cache", "cache"),
        ] {
            command.arg("-o").arg(format!("Dir::{setting}={}", apt.join(path).display()));
        }
        output(
            command
                .args(["-o", "Acquire::Languages=none"])
                .args(action)
                .current_dir(apt.join("download")),
        )?;
    }
    for package in fs::read_dir(apt.join("download"))? {
        let package = package?.path();
        output(Command::new("dpkg-deb").arg("--extract").arg(package).arg(dir))?;
    }
    Ok(fs::remove_dir_all(apt)?)
}
