//! Holds what the agent sees against what nvidia-smi prints.

use std::collections::BTreeSet;

use gpu_dra_agent::Scan;
use gpu_dra_sharing::{Error, Host};

use super::report::{Finding, Report, Verdict};
use crate::host::Installation;

const PROPERTIES: &str =
    "--query-gpu=index,uuid,pci.bus_id,driver_version,mig.mode.current,memory.total,name";
pub const REPORT_IT: &str = "report this, with the output of `selftest -o json`";

pub fn compare(host: &Host, driver: &Installation, scans: &[Scan], report: &mut Report) {
    let smi =
        |arguments: &[&str]| host.run_driver("nvidia-smi", arguments, &driver.programs)?.success();
    let mut add = |what, ours, theirs: Result<_, Error>| {
        let finding = match theirs {
            Ok(theirs) => judge(what, &ours, &theirs),
            Err(error) if error.unsupported => Verdict::Unknown.because(error),
            Err(error) => Verdict::Failed
                .because(format!("it cannot list the {what}: {error}"))
                .remedy("check that it runs on the node, and that --driver-root is right"),
        };
        report.add("nvidia-smi", finding);
    };
    let gpus = scans.iter().map(|scan| gpu_row(scan, &driver.driver.version)).collect();
    let rows = smi(&[PROPERTIES, "--format=csv,noheader,nounits"]);
    add("GPUs", gpus, rows.map(|rows| gpu_rows(&rows, scans)));

    let in_mig_mode = || scans.iter().filter(|scan| scan.mig_enabled == Some(true));
    if in_mig_mode().next().is_some() {
        let devices =
            in_mig_mode().flat_map(|scan| &scan.instances).flat_map(|it| &it.compute_instances);
        add("MIG devices", devices.map(|it| it.uuid.clone()).collect(), mig_uuids(host, driver));
        let profiles = in_mig_mode().flat_map(|Scan { info, profiles, .. }| {
            profiles.iter().map(|it| format!("{} with id {} on GPU {}", it.name, it.id, info.index))
        });
        let listed = smi(&["mig", "-lgip"]).map(|table| profile_rows(&table));
        add("MIG profiles", profiles.collect(), listed);
    }
}

pub fn mig_uuids(host: &Host, driver: &Installation) -> Result<BTreeSet<String>, Error> {
    let listing = host.run_driver("nvidia-smi", &["-L"], &driver.programs)?.success()?;
    let words = listing.split([' ', ')', '\n']);
    Ok(words.filter(|word| word.starts_with("MIG-")).map(String::from).collect())
}

fn gpu_row(Scan { info, mig_enabled, .. }: &Scan, driver_version: &str) -> String {
    let mode = mig_enabled.map_or("[N/A]", |on| if on { "Enabled" } else { "Disabled" });
    let memory =
        if info.memory_bytes == 0 { "[N/A]".into() } else { (info.memory_bytes >> 20).to_string() };
    let index = info.index.to_string();
    [&index, &info.uuid, &info.pci_bus_id, driver_version, mode, &memory, &info.product_name]
        .join(", ")
}

/// nvidia-smi may round a size up to whole MiB where we round it down.
fn gpu_rows(rows: &str, scans: &[Scan]) -> BTreeSet<String> {
    let as_we_round = |row: &str| {
        let Some(scan) = scans.iter().find(|scan| row.contains(&scan.info.uuid)) else {
            return row.into();
        };
        let bytes = scan.info.memory_bytes;
        row.replace(&format!(", {}, ", bytes.div_ceil(1 << 20)), &format!(", {}, ", bytes >> 20))
    };
    rows.lines().map(str::trim).filter(|row| !row.is_empty()).map(as_we_round).collect()
}

fn profile_rows(table: &str) -> BTreeSet<String> {
    let row = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["|", gpu, "MIG", name, id, ..] => Some(format!("{name} with id {id} on GPU {gpu}")),
        _ => None,
    };
    table.lines().filter_map(row).collect()
}

fn judge(what: &str, ours: &BTreeSet<String>, theirs: &BTreeSet<String>) -> Finding {
    if ours == theirs {
        return Verdict::Ok.because(format!("it lists the same {what}, {} in all", ours.len()));
    }
    let only = |one: &BTreeSet<_>, other| Vec::from_iter(one.difference(other).cloned());
    let (ours, theirs) = (only(ours, theirs), only(theirs, ours));
    let differ = format!("of the {what}, only it lists {theirs:?}, and only the agent {ours:?}");
    Verdict::Failed
        .because(differ)
        .remedy(format!("if nothing changed the GPUs meanwhile, {REPORT_IT}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_are_read_from_the_table_of_two_lines_each() {
        let table = "| GPU   Name             ID    Instances   Memory     P2P    SM    DEC   ENC  |\n\
                     |   0  MIG 1g.5gb+me     20     1/1        4.75       No     14     1     0   |\n\
                     |                                                             1     1     1   |\n";
        assert_eq!(profile_rows(table), ["1g.5gb+me with id 20 on GPU 0".to_owned()].into());
    }

    #[test]
    fn a_size_may_differ_by_its_rounding_and_no_more() {
        let mut scan = Scan::default();
        (scan.info.uuid, scan.info.memory_bytes) = ("GPU-a".into(), (100 << 20) + 1);
        scan.info.product_name = "T4".into();
        let agrees = |size| {
            let rows = gpu_rows(
                &format!("0, GPU-a, , 550, [N/A], {size}, T4\n"),
                std::slice::from_ref(&scan),
            );
            rows == [gpu_row(&scan, "550")].into()
        };
        assert_eq!([99, 100, 101, 102].map(agrees), [false, true, true, false]);
    }
}
