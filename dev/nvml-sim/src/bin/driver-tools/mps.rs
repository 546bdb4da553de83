//! `nvidia-cuda-mps-control` and its server: real processes and a real socket, but no CUDA.
//!
//! The answers are those of the real daemons of drivers 535 and 550, and a test holds them to that.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{self, Child};

use crate::traces::Traces;
use crate::{Result, smi};

const MAX_DEVICES: usize = 32;

pub fn control(arguments: &[&str]) -> Result<()> {
    let pipes = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
    let socket = PathBuf::from(pipes).join("control");
    let connect =
        || UnixStream::connect(&socket).map_err(|_| "Cannot find MPS control daemon process");
    match arguments {
        ["-f"] => serve(&socket, false),
        ["-f", "-M"] if smi::driver_branch()? >= 570 => serve(&socket, true),
        // With arguments that it does not know, the real program is a client too.
        _ => {
            connect()?;
            io::stdin().lines().try_for_each(|line| {
                let mut daemon = connect()?;
                writeln!(daemon, "{}", line?)?;
                io::copy(&mut daemon, &mut io::stdout())?;
                Ok(())
            })
        }
    }
}

/// Like a real one with clients, it outlives a daemon that crashes.
pub fn server() -> Result<()> {
    let (mut trace, _) = register()?;
    writeln!(trace, "server")?;
    loop {
        std::thread::park();
    }
}

fn register() -> Result<(File, Vec<String>)> {
    let traces = Traces::around_this_program()?;
    let known = smi::uuids(&traces)?;
    let devices: Vec<_> =
        std::env::var("CUDA_VISIBLE_DEVICES")?.split(',').map(String::from).collect();
    if let Some(unknown) = devices.iter().find(|uuid| !known.contains(uuid)) {
        return Err(format!("no CUDA-capable device {unknown} is detected").into());
    }
    let mut trace = traces.register()?;
    writeln!(trace, "pid {}", process::id())?;
    devices.iter().try_for_each(|uuid| writeln!(trace, "device {uuid}"))?;
    Ok((trace, devices))
}

struct Daemon {
    trace: File,
    devices: Vec<String>,
    thread_percentage: u32,
    /// By the device's ordinal.
    pinned_mebibytes: BTreeMap<usize, u64>,
    servers: Vec<Child>,
}

fn serve(socket: &Path, is_multi_user: bool) -> Result<()> {
    let (mut trace, devices) = register()?;
    if is_multi_user {
        writeln!(trace, "multi-user")?;
    }
    // Lets a client show that it has the daemon's shared memory.
    fs::write("/dev/shm/cuda.shm.stand-in", "")?;
    let listener = UnixListener::bind(socket)
        .map_err(|error| format!("cannot listen on {socket:?}: {error}"))?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    let (pinned_mebibytes, servers) = Default::default();
    let mut daemon = Daemon { trace, devices, thread_percentage: 100, pinned_mebibytes, servers };
    for client in listener.incoming() {
        let (mut client, mut line) = (client?, String::new());
        BufReader::new(&client).read_line(&mut line)?;
        if line.trim() == "quit" {
            break;
        }
        // A client that has gone is not the daemon's problem.
        let _ = client.write_all(daemon.answer(&line)?.as_bytes());
    }
    daemon.servers.iter_mut().try_for_each(Child::kill)?;
    Ok(fs::remove_file(socket)?)
}

impl Daemon {
    /// A value that makes no sense is ignored without a word.
    fn answer(&mut self, line: &str) -> Result<String> {
        Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["set_default_active_thread_percentage", percent] => {
                if let Ok(percent @ 1..=100) = percent.parse() {
                    self.thread_percentage = percent;
                    self.trace.write_all(format!("threads {percent}\n").as_bytes())?;
                }
                format!("{}.0\n", self.thread_percentage)
            }
            ["get_default_active_thread_percentage"] => format!("{}.0\n", self.thread_percentage),
            ["set_default_device_pinned_mem_limit", device, size] => {
                if let (Ok(ordinal @ ..MAX_DEVICES), Some(size)) = (device.parse(), mebibytes(size))
                {
                    self.pinned_mebibytes.insert(ordinal, size);
                    if let Some(uuid) = self.devices.get(ordinal) {
                        self.trace.write_all(format!("pinned {uuid} {size}\n").as_bytes())?;
                    }
                }
                String::new()
            }
            ["get_default_device_pinned_mem_limit", device] => {
                match device.parse().ok().and_then(|it| self.pinned_mebibytes.get(&it)) {
                    Some(size @ 1024..) => format!("{}G\n", size / 1024),
                    Some(size) => format!("{size}M\n"),
                    None => String::new(),
                }
            }
            // A server needs the driver's device nodes, and only root's can make them itself.
            ["start_server", "-uid", uid] if uid == "0" || sees_device_nodes()? => {
                self.servers.push(process::Command::new("nvidia-cuda-mps-server").spawn()?);
                String::new()
            }
            ["get_server_list"] => self.servers.iter().map(|it| format!("{}\n", it.id())).collect(),
            ["start_server", ..] | [] => String::new(),
            [unknown, ..] => format!("Unknown command \"{unknown}\"\n"),
        })
    }
}

fn sees_device_nodes() -> Result<bool> {
    Ok(Path::new("/dev/nvidiactl").exists() || !Traces::around_this_program()?.is_in_container())
}

fn mebibytes(size: &str) -> Option<u64> {
    let number: u64 = size.trim_end_matches(char::is_alphabetic).parse().ok()?;
    number.checked_mul(if size.contains('G') { 1024 } else { 1 })
}
