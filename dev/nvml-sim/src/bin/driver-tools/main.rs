//! Stand-ins for NVIDIA's programs, chosen by the name that this program is run under.
//!
//! The build script compiles it on its own, so it can use nothing but the standard library.

mod hook;
mod mps;
mod policy;
#[expect(dead_code, reason = "this program only reads")]
#[path = "../../records.rs"]
mod records;
mod smi;
#[expect(dead_code, reason = "the other half is for the simulator's library")]
#[path = "../../traces.rs"]
mod traces;

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let outcome = match arguments.as_slice() {
        [program, rest @ ..] if program.ends_with("nvidia-cdi-hook") => hook::run(rest),
        [program, "hook", rest @ ..] if program.ends_with("nvidia-ctk") => hook::run(rest),
        [program, rest @ ..] if program.ends_with("nvidia-cuda-mps-control") => mps::control(rest),
        [program] if program.ends_with("nvidia-cuda-mps-server") => mps::server(),
        [program, "-u", "-c=0"] if program.ends_with("nvidia-modprobe") => load_uvm(),
        [_, "compute-policy", rest @ ..] => policy::run(rest),
        [_, "-L" | "--list-gpus"] => smi::list(),
        [_, "mig", "-lgip"] => smi::list_profiles(),
        [_, query, "--format=csv,noheader,nounits"] => smi::query(query),
        _ => Err(format!("this stand-in does not know {arguments:?}").into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn load_uvm() -> Result<()> {
    Ok(traces::Traces::around_this_program()?.set_uvm(Some(traces::UVM_MAJOR))?)
}

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
