//! `nvidia-smi compute-policy`, to list time slices or to set one, with the real program's exit codes.

use std::process::exit;

use crate::traces::Traces;
use crate::{Result, smi};

const INVALID_ARGUMENT: i32 = 2;
const NOT_SUPPORTED: i32 = 3;
const NOT_FOUND: i32 = 6;

pub fn run(arguments: &[&str]) -> Result<()> {
    if arguments == ["-l"] {
        return list();
    }
    let Some((uuid, slice)) = parse(arguments) else {
        println!("Invalid combination of input arguments.");
        exit(INVALID_ARGUMENT);
    };
    let traces = Traces::around_this_program()?;
    if !uuid.starts_with("GPU-") || !smi::uuids(&traces)?.iter().any(|known| known == uuid) {
        println!("No devices were found");
        exit(NOT_FOUND);
    }
    if traces.time_slice(uuid)?.is_none() {
        println!("Failed to set timeslice for requested devices : Not Supported");
        exit(NOT_SUPPORTED);
    }
    Ok(traces.set_time_slice(uuid, slice)?)
}

fn list() -> Result<()> {
    let traces = Traces::around_this_program()?;
    println!("| GPU compute policies:               |\n| GPU     Name           Value        |");
    let gpus = smi::uuids(&traces)?.into_iter().filter(|uuid| uuid.starts_with("GPU-"));
    for (index, uuid) in gpus.enumerate() {
        if let Some(slice) = traces.time_slice(&uuid)? {
            let name = ["Default", "Short", "Medium", "Long"][slice as usize];
            println!("| {index:3}   Timeslice       {name:14}|");
        }
    }
    Ok(())
}

fn parse<'a>(arguments: &[&'a str]) -> Option<(&'a str, u32)> {
    let words: Vec<_> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
    match words[..] {
        ["-i" | "--id", uuid, "--set-timeslice", slice]
        | ["--set-timeslice", slice, "-i" | "--id", uuid] => {
            Some((uuid, slice.parse().ok().filter(|&slice| slice <= 3)?))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_slice_is_a_number_up_to_three_for_a_named_gpu() {
        assert_eq!(parse(&["-i", "GPU-a", "--set-timeslice", "3"]), Some(("GPU-a", 3)));
        assert_eq!(parse(&["--set-timeslice=0", "--id=GPU-a"]), Some(("GPU-a", 0)));
        for wrong in ["-i GPU-a --set-timeslice 4", "-i GPU-a --set-timeslice Long", "-i GPU-a"] {
            assert_eq!(parse(&wrong.split(' ').collect::<Vec<_>>()), None, "{wrong}");
        }
    }
}
