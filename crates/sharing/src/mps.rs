//! One MPS control daemon for each claim.
//!
//! ```text
//! <folder>/<claim uid>/ready-1      written last: the daemon's pid and start time, and its settings
//!                      output.log   what the daemon and its servers print
//!                      lib/         links to the driver's libraries and MPS programs
//!                      root         a link to the root that they run in, if that is not the node's
//!                      shared/      a tmpfs, with the pipe/ and shm/ that containers get
//! ```
//!
//! Containers can write to `shared/`, so nothing in it is trusted, the daemon's own pid file included.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::host::on_own_thread;
use crate::mounts::PrivateMounts;
use crate::process::{PATIENCE, Process, command, one_line, run, wait};
use crate::{Error, Host, Mps, Programs, Result, cannot, is_identifier};

const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";
/// As NVIDIA's driver has it.
const PIPES_IN_CONTAINER: &str = "/tmp/nvidia-mps";
/// Marks a daemon, and the servers that inherit its environment, as those of one claim's folder.
const OWNER_VARIABLE: &str = "GPU_DRA_MPS_FOLDER";
/// The number is the version of the format.
const RECORD: &str = "ready-1";
/// Keeps a link that a container plants from leading the daemon to the host's files (Linux 5.10 on).
const NOSYMFOLLOW: MsFlags = MsFlags::from_bits_retain(256);
/// How long servers get to leave the GPU in good order.
const GRACE: Duration = Duration::from_secs(10);
/// A server that cannot use its GPU has ended by then.
const SERVER_START: Duration = Duration::from_secs(2);
const CONTROL: &str = "nvidia-cuda-mps-control";
const SERVER: &str = "nvidia-cuda-mps-server";
/// Where a daemon's folder is in the driver's container.
const HOME_IN_ROOT: &str = "tmp/mps";

/// What a container needs in order to be a daemon's client. Without it CUDA silently goes round MPS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerEdits {
    /// As `NAME=value`.
    pub env: Vec<String>,
    /// Writable binds: the folder on the host, and its place in the container.
    pub mounts: Vec<(PathBuf, PathBuf)>,
}

impl Host {
    /// They stay the same when the daemon is restarted.
    pub fn mps_edits(&self, claim_uid: &str) -> Result<ContainerEdits> {
        let home = self.home(claim_uid)?;
        Ok(ContainerEdits {
            env: vec![format!("{PIPE_VARIABLE}={PIPES_IN_CONTAINER}")],
            mounts: vec![
                (home.pipes(), PIPES_IN_CONTAINER.into()),
                (home.shm(), "/dev/shm".into()),
            ],
        })
    }

    /// Whether the daemon that was made ready still lives. It runs no program.
    pub fn mps_is_running(&self, claim_uid: &str) -> Result<bool> {
        let home = self.home(claim_uid)?;
        self.within(|| Ok(home.running().is_some()))
    }

    /// Starts a server for this user, as their first CUDA call would, and fails unless it stays up.
    pub fn try_mps_server(&self, claim_uid: &str, user: u32) -> Result {
        let home = self.home(claim_uid)?;
        self.within(|| {
            home.ask(&format!("start_server -uid {user}"), PATIENCE)?;
            let has_none = || !home.ask("get_server_list", PATIENCE).is_ok_and(|it| !it.is_empty());
            wait(SERVER_START, || !has_none());
            if !wait(SERVER_START, has_none) {
                return Ok(());
            }
            let output = home.printed();
            let cause =
                output.lines().find(|line| line.contains("Failed")).unwrap_or("it gave no cause");
            Err(Error::failed(format!("the MPS server of user {user} ended: {}", one_line(cause))))
        })
    }

    /// Ends the daemon and its servers, and removes its mount and its folder.
    pub fn stop_mps(&self, claim_uid: &str) -> Result {
        let home = self.home(claim_uid)?;
        self.within(|| home.remove())
    }

    pub(crate) fn start_mps(&self, claim_uid: &str, mps: &Mps, programs: &Programs) -> Result {
        let home = self.home(claim_uid)?;
        // The daemon would start without its server, and CUDA would then fail in the containers.
        let files = [(CONTROL, programs.file(CONTROL)?), (SERVER, programs.file(SERVER)?)];
        let settings = mps.record();
        self.within(|| {
            if home.running().is_some_and(|(_, running_with)| running_with == settings) {
                // An earlier release may have started it, and left a limit unset.
                return home.set_limits(mps);
            }
            home.kill_all()?;
            home.furnish(files, programs).map_err(cannot("set up", &home.0))?;
            let mut child = home.spawn(mps)?;
            let pid = child.id();
            let ready =
                self.adopt(pid).and_then(|()| home.configure(&mut child, mps)).and_then(|()| {
                    let daemon = Process::with_pid(pid).ok_or_else(|| home.has_ended(mps))?;
                    let record = home.0.join(RECORD);
                    fs::write(&record, format!("{daemon}\n{settings}"))
                        .map_err(cannot("write", &record))
                });
            // Reaps it, should it end before this process does.
            std::thread::spawn(move || child.wait());
            // A daemon without its limits must not serve anyone.
            ready.or_else(|error| home.kill_all().and(Err(error)))
        })
    }

    fn home(&self, claim_uid: &str) -> Result<Home> {
        if !is_identifier(claim_uid) {
            return Err(Error::failed(format!("{claim_uid:?} is not a claim's uid")));
        }
        Ok(Home(self.folder.join(claim_uid)))
    }
}

/// One daemon's folder.
struct Home(PathBuf);

impl Home {
    fn shared(&self) -> PathBuf {
        self.0.join("shared")
    }

    fn pipes(&self) -> PathBuf {
        self.shared().join("pipe")
    }

    fn shm(&self) -> PathBuf {
        self.shared().join("shm")
    }

    fn output(&self) -> PathBuf {
        self.0.join("output.log")
    }

    fn printed(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output()).unwrap_or_default()).into_owned()
    }

    /// A link to the control program, so that a daemon can be stopped without finding the driver.
    fn program(&self) -> PathBuf {
        self.0.join("lib").join(CONTROL)
    }

    fn root_link(&self) -> PathBuf {
        self.0.join("root")
    }

    /// The daemon and its settings, if it was made ready and lives.
    fn running(&self) -> Option<(Process, String)> {
        let record = fs::read_to_string(self.0.join(RECORD)).ok()?;
        let (daemon, settings) = record.split_once('\n')?;
        Process::parse(daemon).filter(|it| it.is_alive()).map(|it| (it, settings.into()))
    }

    fn is_mounted(&self) -> bool {
        let device = |path: &Path| fs::metadata(path).ok().map(|found| found.dev());
        device(&self.shared()).is_some_and(|shared| Some(shared) != device(&self.0))
    }

    /// Keeps the folders that running containers have mounted, but not a dead daemon's pipes.
    fn furnish(&self, files: [(&str, &Path); 2], programs: &Programs) -> io::Result<()> {
        let lib = self.0.join("lib");
        if lib.exists() {
            fs::remove_dir_all(&lib)?;
        }
        // The daemon starts each server as its client's user, who must get at all of these.
        make_folder(&lib, 0o711)?;
        make_folder(&self.0.join("log"), 0o1733)?;
        make_folder(&self.shared(), 0o711)?;
        // The driver's own folder would also bring its C library, which need not suit the host's loader.
        programs.libraries.iter().try_for_each(|(name, file)| symlink(file, lib.join(name)))?;
        files.iter().try_for_each(|(name, file)| symlink(file, lib.join(name)))?;
        if self.root_link().is_symlink() {
            fs::remove_file(self.root_link())?;
        }
        programs.root.iter().try_for_each(|root| symlink(root, self.root_link()))?;
        if !self.is_mounted() {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | NOSYMFOLLOW;
            mount(Some("tmpfs"), &self.shared(), Some("tmpfs"), flags, Some("mode=711"))?;
        }
        make_folder(&self.pipes(), 0o1777)?;
        make_folder(&self.shm(), 0o1777)?;
        for entry in fs::read_dir(self.pipes())? {
            let path = entry?.path();
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        }
        Ok(())
    }

    /// Moves the calling thread to where MPS programs run, with the claim's own `/dev/shm`. Returns
    /// the command of the control program there.
    fn enter(&self) -> io::Result<Command> {
        let mounts = PrivateMounts::enter()?;
        let home = if let Ok(root) = fs::read_link(self.root_link()) {
            // A /tmp of their own gives the mount a place without changing the driver's files.
            mounts.tmpfs(&root.join("tmp"))?;
            fs::create_dir(root.join(HOME_IN_ROOT))?;
            mounts.bind(&self.0, &root.join(HOME_IN_ROOT))?;
            mounts.bind(&self.shm(), &root.join("dev/shm"))?;
            mounts.change_root(&root)?;
            Self(Path::new("/").join(HOME_IN_ROOT))
        } else {
            mounts.bind(&self.shm(), "/dev/shm".as_ref())?;
            Self(self.0.clone())
        };
        let mut control = command(&home.program());
        control.env(PIPE_VARIABLE, home.pipes()).env("CUDA_MPS_LOG_DIRECTORY", home.0.join("log"));
        control.env("LD_LIBRARY_PATH", home.0.join("lib")).env("PATH", home.0.join("lib"));
        Ok(control)
    }

    /// In the foreground, so that its pid is known.
    fn spawn(&self, mps: &Mps) -> Result<Child> {
        let spawn = || -> io::Result<Child> {
            let (input, output) = (File::open("/dev/null")?, File::create(self.output())?);
            let mut daemon = self.enter()?;
            daemon.arg("-f").args(mps.is_multi_user.then_some("-M"));
            daemon.env("CUDA_VISIBLE_DEVICES", mps.devices.join(","));
            daemon.env(OWNER_VARIABLE, &self.0).process_group(0);
            daemon.stdin(input).stdout(output.try_clone()?).stderr(output).spawn()
        };
        on_own_thread(|| spawn().map_err(cannot("start", &self.program())))
    }

    fn configure(&self, daemon: &mut Child, mps: &Mps) -> Result {
        let mut answer = Ok(String::new());
        wait(PATIENCE, || {
            answer = self.ask("get_default_active_thread_percentage", PATIENCE);
            answer.is_ok() || !matches!(daemon.try_wait(), Ok(None))
        });
        if !matches!(daemon.try_wait(), Ok(None)) {
            return Err(self.has_ended(mps));
        }
        answer.and_then(|_| self.set_limits(mps))
    }

    /// The daemon ignores much of what it cannot do, and the exit code says only that it was reached.
    /// So each limit is read back.
    fn set_limits(&self, mps: &Mps) -> Result {
        let refusal = |line: &str, answer: &str| {
            Err(Error::unsupported(format!(
                "MPS answered `{line}` with {answer:?}, so that limit does not hold; remove it, or \
                 upgrade the driver"
            )))
        };
        for limit in mps.limits() {
            let answer = self.ask(&limit.set, PATIENCE)?;
            if !answer.is_empty() && !limit.answers.contains(&answer) {
                return refusal(&limit.set, &answer);
            }
            let answer = self.ask(&limit.get, PATIENCE)?;
            if !limit.answers.contains(&answer) {
                return refusal(&limit.get, &answer);
            }
        }
        Ok(())
    }

    fn ask(&self, line: &str, patience: Duration) -> Result<String> {
        let output = on_own_thread(|| {
            let client = self.enter().map_err(cannot("start", &self.program()))?;
            run(client, &format!("{line}\n"), patience)
        })?;
        output.success().map(|answer| one_line(&answer)).map_err(|cause| {
            Error::failed(format!("the MPS control daemon did not take `{line}`: {cause}"))
        })
    }

    fn has_ended(&self, mps: &Mps) -> Error {
        let said = one_line(&self.printed());
        // A program that does not know the option takes itself for a client.
        if mps.is_multi_user && said.contains("Cannot find MPS control daemon") {
            return Error::unsupported(
                "this driver's MPS has no multi-user mode; upgrade the driver, or remove multiUser \
                 and run all of the claim's containers as one user"
                    .into(),
            );
        }
        Error::failed(format!(
            "the MPS control daemon ended at once: {said}; see {}",
            self.output().display()
        ))
    }

    /// Also ends a daemon that a crash left unrecorded, and servers that outlived theirs.
    fn kill_all(&self) -> Result {
        let mut mark = OsString::from(format!("{OWNER_VARIABLE}="));
        mark.push(&self.0);
        // A process loses its environment before it has let go of the GPU.
        let mut left: BTreeSet<_> = self.running().map(|(daemon, _)| daemon).into_iter().collect();
        let ended = wait(PATIENCE, || {
            left.extend(Process::with_variable(mark.as_encoded_bytes()));
            left.retain(|process| process.is_alive());
            left.iter().for_each(|process| process.kill());
            left.is_empty()
        });
        let stuck = || {
            cannot("end the MPS processes of", &self.0)("look for a hung GPU in the kernel's log")
        };
        ended.then_some(()).ok_or_else(stuck)
    }

    fn remove(&self) -> Result {
        if !self.0.exists() {
            return Ok(());
        }
        if let Some((daemon, _)) = self.running()
            && self.ask("quit", GRACE).is_ok()
        {
            wait(GRACE, || !daemon.is_alive());
        }
        self.kill_all()?;
        if self.is_mounted() {
            umount2(&self.shared(), MntFlags::MNT_DETACH)
                .map_err(cannot("unmount", &self.shared()))?;
        }
        fs::remove_dir_all(&self.0).map_err(cannot("remove", &self.0))
    }
}

fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o711).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}
