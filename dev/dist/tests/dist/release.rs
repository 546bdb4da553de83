use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use dist::{Release, Repository};
use serde_json::Value;
use tempfile::TempDir;

use crate::{documents, run};

/// A release of small stand-ins, from a folder that also holds the simulator. The scenarios package
/// the real programs.
fn release() -> (TempDir, Release) {
    let dir = tempfile::Builder::new().prefix("a release's ").tempdir().unwrap();
    for name in ["gpu-dra-controller", "gpu-dra-agent", "kubectl-gpu", "libnvml_sim.so"] {
        fs::copy("/bin/true", dir.path().join(name)).unwrap();
    }
    let repository = "registry.test:5000/team/gpu-dra".parse().unwrap();
    let release = Release::write(dir.path(), &repository, &dir.path().join("out")).unwrap();
    (dir, release)
}

fn files_in(archive: &Path) -> BTreeSet<String> {
    let listing = run(Command::new("tar").arg("-tf").arg(archive));
    listing.lines().filter(|path| !path.ends_with('/')).map(str::to_owned).collect()
}

#[test]
fn the_same_programs_give_the_same_files_at_another_time_and_place() {
    let (_first_dir, first) = release();
    std::thread::sleep(std::time::Duration::from_millis(1100));
    let (dir, second) = release();
    assert_eq!(
        fs::read_to_string(first.checksums).unwrap(),
        fs::read_to_string(&second.checksums).unwrap()
    );

    let mut check = Command::new("sha256sum");
    let checked =
        run(check.arg("--check").arg(second.checksums).current_dir(dir.path().join("out")));
    assert_eq!(checked.lines().count(), 6);
    assert_eq!(fs::read_dir(dir.path().join("out")).unwrap().count(), 7);
    assert_eq!(Vec::from_iter(files_in(&second.plugin)), ["LICENSE", "kubectl-gpu"]);
}

#[test]
fn the_image_holds_the_daemons_and_what_nvml_links_and_install_yaml_names_it() {
    let (dir, release) = release();
    run(Command::new("tar").arg("-xf").arg(&release.image).current_dir(&dir));
    let json = |path: &Path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let blob = |descriptor: &Value| {
        dir.path().join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    };
    let image = &json(&dir.path().join("index.json"))["manifests"][0];
    let files = files_in(&blob(&json(&blob(image))["layers"][0]));

    let programs: Vec<_> = files.iter().filter_map(|it| it.strip_prefix("usr/bin/")).collect();
    assert_eq!(programs, ["gpu-dra-agent", "gpu-dra-controller"]);
    for library in ["libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"] {
        assert!(files.iter().any(|path| path.ends_with(library)), "no {library} in {files:?}");
    }
    assert!(
        !files.iter().any(|path| path.contains("nvml") || path.contains("nvidia")),
        "{files:?}"
    );

    let name = format!("registry.test:5000/team/gpu-dra:{}", dist::VERSION);
    assert_eq!(image["annotations"]["io.containerd.image.name"], name);
    for (file, class) in
        [(release.install_yaml, "ResourceClass"), (release.install_v1_yaml, "DeviceClass")]
    {
        let objects = documents(&fs::read_to_string(file).unwrap());
        let images =
            objects.iter().filter_map(|it| it.pointer("/spec/template/spec/containers/0/image"));
        assert_eq!(images.collect::<Vec<_>>(), [&name, &name], "two daemons and no hook");
        assert!(objects.iter().any(|it| it["kind"] == class), "no {class}");
    }
}

#[test]
fn a_name_that_the_kubelet_would_read_differently_is_refused() {
    for name in [
        "",
        "gpu-dra",
        "team/gpu-dra",
        "a.test/gpu:1",
        "a.test/GPU",
        "a.test/",
        "a.test/b\nc: d",
        "https://a.test/b",
    ] {
        let error = name.parse::<Repository>().unwrap_err();
        assert!(error.to_string().contains("such as"), "{name:?}");
    }
}
