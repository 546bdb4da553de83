//! Checks that the node's container runtime reads CDI specs. One that does not starts containers
//! without their GPUs, and says nothing.

use std::fs;
use std::path::Path;

use super::report::{Finding, Report, Verdict};
use crate::host::processes;
use crate::options::Options;

pub fn check(options: &Options, report: &mut Report) {
    let judge = |process: &Path| match fs::read_to_string(process.join("comm")).ok()?.trim() {
        "crio" => Some(Verdict::Ok.because("CRI-O always has CDI on")),
        "containerd" => match containerd_configuration(options, process) {
            Ok(configuration) => judge_containerd(&configuration, &options.specs().folder),
            Err(error) => Some(
                Verdict::Unknown
                    .because(format!("cannot read containerd's configuration: {error}"))
                    .remedy("look for enable_cdi in `containerd config dump`"),
            ),
        },
        _ => None,
    };
    let mut findings: Vec<_> =
        processes(&options.proc_root).values().filter_map(|it| judge(it)).collect();
    if findings.is_empty() {
        let unseen = Verdict::Unknown.because("neither containerd nor CRI-O is to be seen");
        findings.push(unseen.remedy("run this on the node, or in a pod with hostPID"));
    }
    findings.into_iter().for_each(|finding| report.add("runtime", finding));
}

/// containerd itself merges the defaults, the file and its imports.
fn containerd_configuration(options: &Options, process: &Path) -> anyhow::Result<String> {
    let command_line = String::from_utf8_lossy(&fs::read(process.join("cmdline"))?).into_owned();
    let words = command_line.split('\0').flat_map(|word| word.splitn(2, '='));
    let file = words.skip_while(|word| !["--config", "-config", "-c"].contains(word)).take(2);
    let arguments: Vec<_> = file.chain(["config", "dump"]).collect();
    Ok(options.host().run(&fs::read_link(process.join("exe"))?, &arguments)?.success()?)
}

/// `None` for one that does not serve the kubelet, as Docker's does not.
fn judge_containerd(configuration: &str, cdi_root: &Path) -> Option<Finding> {
    let value =
        |key| configuration.lines().find_map(|it| it.trim().strip_prefix(key)?.strip_prefix(" = "));
    let strings =
        |list: &str| Vec::from_iter(list.split(['"', '\'']).skip(1).step_by(2).map(String::from));
    let disabled = strings(value("disabled_plugins").unwrap_or_default());
    if disabled.iter().any(|it| it == "cri" || it.ends_with(".cri")) {
        return None;
    }
    let Some(folders) = value("cdi_spec_dirs").map(strings) else {
        let too_old = Verdict::Failed.because("this containerd has no CDI");
        return Some(too_old.remedy("upgrade it to 1.7 or later"));
    };
    let in_run = |path: &Path| {
        path.strip_prefix("/var/run").or(path.strip_prefix("/run")).ok().map(Path::to_owned)
    };
    let is_ours = |folder: &Path| {
        folder == cdi_root || in_run(folder).is_some_and(|it| Some(it) == in_run(cdi_root))
    };
    Some(if value("enable_cdi") == Some("false") {
        let remedy = "set enable_cdi = true in its CRI plugin, and restart it";
        Verdict::Failed.because("containerd's configuration has CDI off").remedy(remedy)
    } else if folders.iter().any(|folder| is_ours(folder.as_ref())) {
        Verdict::Ok
            .because(format!("containerd's configuration has CDI on, with {}", cdi_root.display()))
    } else {
        let elsewhere = format!("containerd reads CDI specs from {}", folders.join(" and "));
        Verdict::Failed
            .because(elsewhere)
            .remedy(format!("set --cdi-root to that, not {}", cdi_root.display()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn containerd_must_have_cdi_on_and_read_our_folder() {
        let folders = "  cdi_spec_dirs = [\"/etc/cdi\", \"/var/run/cdi\"]\n";
        for (configuration, expected) in [
            (format!("{folders}  enable_cdi = true"), Some("has CDI on")),
            (folders.replace('"', "'"), Some("has CDI on")),
            (format!("{folders}  enable_cdi = false"), Some("has CDI off")),
            ("cdi_spec_dirs = ['/etc/cdi']".into(), Some("reads CDI specs from /etc/cdi")),
            ("disabled_plugins = []".into(), Some("has no CDI")),
            ("disabled_plugins = [\"cri\"]".into(), None),
        ] {
            let finding = judge_containerd(&configuration, "/run/cdi".as_ref());
            assert_eq!(finding.is_some(), expected.is_some(), "{configuration}");
            if let Some((finding, expected)) = finding.zip(expected) {
                assert!(finding.message.contains(expected), "{finding:?}");
                assert_eq!(finding.result == Verdict::Ok, expected == "has CDI on");
            }
        }
    }
}
