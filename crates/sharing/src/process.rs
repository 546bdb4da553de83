//! Running programs, and knowing processes again.

use std::fmt;
use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Error, Result, cannot};

/// nvidia-smi takes seconds on a busy node without the persistence daemon.
pub const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);

/// One process. Its pid alone may later be another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    pid: u32,
    /// In clock ticks since boot.
    started: u64,
}

impl Process {
    /// The one that has this pid now, unless it has ended.
    pub fn with_pid(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // What follows the name, which may hold anything.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let (state, threads, started) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
        // Its files stay open until its last thread is gone.
        let has_ended = matches!(state, "Z" | "X") && matches!(threads, "0" | "1");
        (!has_ended).then_some(Self { pid, started: started.parse().ok()? })
    }

    /// Those that were started with this `NAME=value`.
    pub fn with_variable(variable: &[u8]) -> Vec<Self> {
        let has_it = |process: &Self| {
            let environment =
                fs::read(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
            environment.split(|&byte| byte == 0).any(|entry| entry == variable)
        };
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter_map(Self::with_pid).filter(has_it).collect()
    }

    /// The reverse of `to_string`.
    pub fn parse(text: &str) -> Option<Self> {
        let (pid, started) = text.split_once(' ')?;
        Some(Self { pid: pid.parse().ok()?, started: started.parse().ok()? })
    }

    pub fn is_alive(self) -> bool {
        Self::with_pid(self.pid) == Some(self)
    }

    pub fn kill(self) {
        if self.is_alive() {
            // The caller waits for it to end, and so learns of a failure.
            let _ = kill(Pid::from_raw(self.pid.cast_signed()), Signal::SIGKILL);
        }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.pid, self.started)
    }
}

/// Whether the condition came to hold in time.
pub fn wait(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > patience {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

/// How a program ended, and all that it printed.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub text: String,
}

impl Output {
    /// The text, if the program succeeded. Otherwise the error says what went wrong on one line.
    pub fn success(self) -> Result<String> {
        if self.status.success() { Ok(self.text) } else { Err(Error::failed(self.to_string())) }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", one_line(&self.text), self.status)
    }
}

/// Runs a program that says no more than a pipe holds.
pub fn run(mut command: Command, input: &str, patience: Duration) -> Result<Output> {
    let program = PathBuf::from(command.get_program());
    let run = move || {
        let (mut output, sink) = io::pipe()?;
        let mut child =
            command.stdin(Stdio::piped()).stdout(sink.try_clone()?).stderr(sink).spawn()?;
        // It holds the pipe open.
        drop(command);
        // A program that does not read it says why by how it ends.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        if !wait(patience, || !matches!(child.try_wait(), Ok(None))) {
            child.kill()?;
            // One that hangs in the driver may take long to die.
            std::thread::spawn(move || child.wait());
            return Err(io::Error::other(format!("no answer within {patience:?}")));
        }
        let mut text = Vec::new();
        output.read_to_end(&mut text)?;
        Ok(Output { status: child.wait()?, text: String::from_utf8_lossy(&text).into_owned() })
    };
    run().map_err(cannot("run", &program))
}

/// A command that has nothing of the agent's environment.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().current_dir("/");
    command
}

pub fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(300).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_has_taken_over_a_pid_is_not_mistaken_for_its_first_owner() {
        let this = Process::with_pid(std::process::id()).unwrap();
        assert!(Process::parse(&this.to_string()).unwrap().is_alive());
        assert!(!Process { started: this.started - 1, ..this }.is_alive());
    }

    #[test]
    fn a_program_that_hangs_is_given_up_on() {
        let mut sleep = command("/bin/sleep".as_ref());
        sleep.arg("600");
        let error = run(sleep, "", POLL).unwrap_err();
        assert_eq!(error.message, "cannot run /bin/sleep: no answer within 10ms");
    }
}
