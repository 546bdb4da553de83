//! Our CDI hook, judged by glibc's own ldconfig and loader. Both must enter the image, which needs root.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use dev_cluster::tools::NvidiaDriver;
use dev_cluster::{check_root, or_skip, output};
use serde_json::json;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-dra-agent");
/// No loader looks here by itself.
const FOLDER: &str = "/opt/driver";
const COMPAT: &str = "/usr/local/cuda/compat";

struct Container {
    bundle: tempfile::TempDir,
}

impl Container {
    fn empty() -> Self {
        let bundle = tempfile::tempdir().unwrap();
        fs::write(
            bundle.path().join("config.json"),
            json!({"root": {"path": "rootfs"}}).to_string(),
        )
        .unwrap();
        fs::create_dir(bundle.path().join("rootfs")).unwrap();
        Self { bundle }
    }

    /// An image with `true` and what it and libcuda link, and the real libcuda where a runtime mounts it.
    fn with_real_libcuda() -> Option<Self> {
        let driver =
            or_skip(check_root("entering an image").and_then(|()| NvidiaDriver::fetch(550)))?;
        let (container, libcuda) = (Self::empty(), driver.libraries.join("libcuda.so.1"));
        let linked = output(Command::new("ldd").arg("/bin/true").arg(&libcuda)).unwrap();
        let files =
            linked.split_whitespace().filter(|it| it.starts_with('/') && !it.ends_with(':'));
        for file in files.chain(["/bin/true"]) {
            fs::copy(file, container.place(file)).unwrap();
        }
        fs::copy(libcuda, container.place(&format!("{FOLDER}/libcuda.so.550.1"))).unwrap();
        Some(container)
    }

    fn path(&self, path: &str) -> PathBuf {
        self.bundle.path().join(format!("rootfs{path}"))
    }

    /// A path whose folder exists.
    fn place(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.path(path).with_file_name("")).unwrap();
        self.path(path)
    }

    fn run(&self, mut hook: Command) -> Result<String, String> {
        hook.args(["cdi-hook", "--host-driver-version=550.1"]);
        for name in ["libcuda.so", "libcuda.so.1"] {
            hook.args([
                format!("--link=libcuda.so.550.1::{FOLDER}/{name}"),
                format!("--library={FOLDER}/{name}"),
            ]);
        }
        let mut hook = hook
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        write!(hook.stdin.take().unwrap(), "{}", json!({"bundle": self.bundle.path()})).unwrap();
        let output = hook.wait_with_output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    fn run_hook(&self) -> Result<String, String> {
        self.run(Command::new(PROGRAM))
    }

    fn ldconfig(&self, arguments: &[&str]) -> String {
        output(Command::new("/sbin/ldconfig").arg("-r").arg(self.path("")).args(arguments)).unwrap()
    }

    fn cached(&self) -> BTreeSet<String> {
        self.ldconfig(&["-p"])
            .lines()
            .filter(|it| it.contains(" => "))
            .map(|it| it.trim().into())
            .collect()
    }

    /// The file that the loader takes for this name.
    fn loads(&self, library: &str) -> String {
        let loader = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
        let loader = loader.iter().find(|it| self.path(it).exists()).unwrap();
        let mut list = Command::new("/usr/sbin/chroot");
        let listed = output(list.arg(self.path("")).args([
            loader,
            "--preload",
            library,
            "--list",
            "/bin/true",
        ]));
        let prefix = format!("{library} => ");
        let path = listed
            .unwrap()
            .lines()
            .find_map(|it| Some(it.trim().strip_prefix(&prefix)?.to_owned()));
        path.unwrap_or_default().split(' ').next().unwrap().into()
    }
}

#[test]
fn d5_the_loader_finds_libcuda_through_the_cache_and_every_library_of_the_image_as_before() {
    let Some(container) = Container::with_real_libcuda() else { return };
    // This one has no name of its own, so each copy is listed under its file's.
    let sample = output(
        Command::new("find")
            .args(["/usr/lib", "/usr/lib64", "-name", "UTF-16.so"])
            .arg("-print")
            .arg("-quit"),
    );
    let sample = sample.unwrap().trim().to_owned();
    let names = [
        "liba.so.9",
        "liba.so.10",
        "liba2.so",
        "libaB.so",
        "liba-b.so",
        "libcublas.so",
        "libcuda9.so",
        "libz9.so",
    ];
    for name in names {
        fs::copy(&sample, container.place(&format!("/opt/image/{name}"))).unwrap();
    }
    fs::copy(&sample, container.place("/opt/image/glibc-hwcaps/x86-64-v2/libz9.so")).unwrap();
    fs::write(container.place("/etc/ld.so.conf"), "include /etc/ld.so.conf.d/*.conf\n/opt/image\n")
        .unwrap();

    // glibc misreads its own glibc-hwcaps in the older format, and the hook writes the newer.
    container.ldconfig(&["-X", "-c", "new"]);
    let (cached, loaded) = (container.cached(), names.map(|it| container.loads(it)));
    assert!(loaded.iter().all(|it| it.starts_with("/opt/image/")), "{loaded:?}");

    for format in ["new", "compat"] {
        let _ = fs::remove_dir_all(container.path("/etc/ld.so.conf.d"));
        container.ldconfig(&["-X", "-c", format]);
        assert_eq!(container.loads("libcuda.so.1"), "");

        for _ in 0..2 {
            container.run_hook().unwrap();
        }

        assert_eq!(container.loads("libcuda.so.1"), "/opt/driver/libcuda.so.1", "{format}");
        assert_eq!(container.loads("libcuda.so"), "/opt/driver/libcuda.so");
        assert_eq!(names.map(|it| container.loads(it)), loaded, "{format}");
        let now = container.cached();
        assert!(now.is_superset(&cached) && now.len() == cached.len() + 2, "{now:#?}");
    }
    container.ldconfig(&[]);
    assert_eq!(
        container.loads("libcuda.so.1"),
        "/opt/driver/libcuda.so.1",
        "after the container's own ldconfig"
    );
}

#[test]
fn d7_an_images_own_libcuda_is_used_only_if_it_is_of_a_later_branch_than_the_driver() {
    let Some(container) = Container::with_real_libcuda() else { return };
    for (version, folder) in [("535.1.2", FOLDER), ("550.999.1", FOLDER), ("1000.1.2", COMPAT)] {
        let _ = fs::remove_dir_all(container.path(COMPAT));
        let file = container.place(&format!("{COMPAT}/libcuda.so.{version}"));
        fs::hard_link(container.path("/opt/driver/libcuda.so.550.1"), &file).unwrap();
        symlink(file.file_name().unwrap(), file.with_file_name("libcuda.so.1")).unwrap();

        container.run_hook().unwrap();

        assert_eq!(container.loads("libcuda.so.1"), format!("{folder}/libcuda.so.1"), "{version}");
    }
}

#[test]
fn d7_the_containers_libraries_are_told_to_make_no_device_nodes() {
    let Some(()) = or_skip(check_root("a mount")) else { return };
    let (container, parameters) = (Container::empty(), "/proc/driver/nvidia/params");
    fs::write(container.place(parameters), "ResmanDebugLevel: 1\nModifyDeviceFiles: 1\n").unwrap();
    let mut hook = Command::new("unshare");
    hook.args(["--mount", "sh", "-c", r#""$@" && cat "$0""#])
        .arg(container.path(parameters))
        .arg(PROGRAM);

    assert_eq!(container.run(hook).unwrap(), "ResmanDebugLevel: 1\nModifyDeviceFiles: 0\n");
    assert!(fs::read_to_string(container.path(parameters)).unwrap().ends_with("Files: 1\n"));
    assert_eq!(fs::read_dir(container.path("/dev")).unwrap().count(), 0);
}

#[test]
fn an_images_links_lead_nowhere_outside_it_and_a_pipe_in_place_of_its_cache_holds_nothing_up() {
    for absolute in [true, false] {
        let container = Container::empty();
        let outside = container.bundle.path().join("outside");
        fs::create_dir(&outside).unwrap();
        let target = if absolute { outside.clone() } else { Path::new("../outside").into() };
        let inside = if absolute { outside.to_str().unwrap() } else { "/outside" };
        nix::unistd::mkfifo(
            &container.place(&format!("{inside}/ld.so.cache")),
            nix::sys::stat::Mode::S_IRWXU,
        )
        .unwrap();
        ["/etc", "/opt"]
            .iter()
            .for_each(|folder| symlink(&target, container.path(folder)).unwrap());

        container.run_hook().unwrap();

        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
        assert!(container.path(&format!("{inside}/ld.so.cache")).is_file());
    }
}

#[test]
fn a_cache_that_cannot_be_written_fails_the_container_with_the_cause() {
    let container = Container::empty();
    fs::write(container.path("/etc"), "not a folder").unwrap();

    let error = container.run_hook().unwrap_err();

    assert!(
        error.contains("cannot write /etc/ld.so.cache") && error.contains("read-only volume"),
        "{error}"
    );
}
