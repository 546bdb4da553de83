//! What `nvidia-smi` lists. In a container that is the live devices whose nodes are in its `/dev`.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use crate::Result;
use crate::records::Records;
use crate::traces::Traces;

pub fn list() -> Result<()> {
    if let Ok(traces) = Traces::around_this_program() {
        println!("{}", visible(&listings(&Records(traces.hardware()?))?, |_| true).join("\n"));
        return Ok(());
    }
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    let mounted = |library: &str| {
        let mut points = mounts.lines().filter_map(|line| line.split(' ').nth(4));
        let found = points.find(|point| point.contains(&format!("/{library}.so.")));
        found.ok_or(format!(
            "NVIDIA-SMI couldn't find {library}.so: the driver's libraries are not mounted"
        ))
    };
    mounted("libnvidia-ml")?;
    let records = Records(File::open(mounted("libcuda")?)?);
    if !has_node("nvidiactl:195:255") {
        return Err(
            "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.".into(),
        );
    }
    match visible(&listings(&records)?, has_node).as_slice() {
        [] => return Err("No devices found.".into()),
        lines => println!("{}", lines.join("\n")),
    }
    Ok(())
}

/// The UUIDs of the GPUs that answer, and of their MIG devices.
pub fn uuids(traces: &Traces) -> Result<Vec<String>> {
    let listings = listings(&Records(traces.hardware()?))?.concat();
    Ok(listings.lines().filter_map(|line| Some(line.split('\t').nth(1)?.to_owned())).collect())
}

pub fn query(argument: &str) -> Result<()> {
    let names = argument.strip_prefix("--query-gpu=").ok_or("this stand-in queries only GPUs")?;
    for gpu in details()? {
        let properties = gpu.lines().next().unwrap_or_default();
        let value = |name| {
            let found =
                properties.split('\t').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
            found.ok_or(format!("Field \"{name}\" is not a valid field to query."))
        };
        println!(
            "{}",
            names.split(',').map(value).collect::<std::result::Result<Vec<_>, _>>()?.join(", ")
        );
    }
    Ok(())
}

pub fn driver_branch() -> Result<u32> {
    let details = details()?.concat();
    let version = details.split_once("driver_version=").and_then(|(_, rest)| rest.split_once('.'));
    Ok(version.ok_or("the machine has no GPU")?.0.parse()?)
}

/// The first four columns of the real table.
pub fn list_profiles() -> Result<()> {
    println!("| GPU instance profiles:\n| GPU   Name             ID    Instances");
    for (index, gpu) in details()?.iter().enumerate() {
        for (name, id) in gpu.lines().skip(1).filter_map(|line| line.split_once('\t')) {
            println!("| {index:3}  MIG {name:13} {id:>2}     -/-");
        }
    }
    Ok(())
}

fn listings(records: &Records) -> Result<Vec<String>> {
    texts(records, 0)
}

fn details() -> Result<Vec<String>> {
    texts(&Records(Traces::around_this_program()?.hardware()?), 1)
}

/// The same part of each GPU's record.
fn texts(records: &Records, part: usize) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    while let Some((_, record)) = records.read(texts.len() + 1)? {
        texts.push(String::from_utf8(record)?.split('\0').nth(part).unwrap_or_default().to_owned());
    }
    Ok(texts)
}

/// Whether `path:major:minor` is in `/dev`. The node is never opened: no driver stands behind it.
fn has_node(node: &str) -> bool {
    let Some((path, numbers)) = node.split_once(':') else { return false };
    fs::metadata(format!("/dev/{path}")).is_ok_and(|found| {
        let device = found.rdev();
        let (major, minor) = (device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xfff00);
        found.file_type().is_char_device() && numbers == format!("{major}:{minor}")
    })
}

/// Like the real program, this numbers only what it can see.
fn visible(listings: &[String], has_node: impl Fn(&str) -> bool) -> Vec<String> {
    let reachable = |line: &str| {
        let mut fields = line.split('\t');
        let (name, uuid) = (fields.next()?, fields.next()?);
        fields.all(&has_node).then(|| (name.to_owned(), uuid.to_owned()))
    };
    let gpus = listings
        .iter()
        .filter_map(|listing| Some((reachable(listing.lines().next()?)?, listing.lines().skip(1))));
    let mut lines = Vec::new();
    for (index, ((name, uuid), mig_devices)) in gpus.enumerate() {
        lines.push(format!("GPU {index}: {name} (UUID: {uuid})"));
        for (index, (name, uuid)) in mig_devices.filter_map(reachable).enumerate() {
            lines.push(format!("  MIG {name:11} Device {index:2}: (UUID: {uuid})"));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen_with(nodes: &[&str]) -> Vec<String> {
        let listings = [
            "T4\tGPU-a\tgpu1\n",
            "",
            "A30\tGPU-b\tgpu0\n1g.6gb\tMIG-x\tgi3\tci3\n2g.12gb\tMIG-y\tgi2\tci2\n",
        ];
        visible(&listings.map(String::from), |node| nodes.contains(&node))
    }

    #[test]
    fn only_injected_devices_are_listed_and_they_are_numbered_from_zero() {
        assert_eq!(
            seen_with(&["gpu0", "gi2", "ci2"]),
            ["GPU 0: A30 (UUID: GPU-b)", "  MIG 2g.12gb     Device  0: (UUID: MIG-y)"]
        );
    }

    #[test]
    fn a_mig_device_needs_its_gpu_and_both_of_its_capabilities() {
        assert_eq!(seen_with(&["gpu0", "gi2", "ci3"]), ["GPU 0: A30 (UUID: GPU-b)"]);
        assert_eq!(seen_with(&["gpu1", "gi2", "ci2"]), ["GPU 0: T4 (UUID: GPU-a)"]);
    }
}
