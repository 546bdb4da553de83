//! `gpu-dra-agent selftest`: shows on a real node what the tests can show only on the simulator.

mod exercise;
mod files;
mod original;
mod report;
mod runtime;
mod smi;

use anyhow::ensure;
use gpu_dra_agent::Scan;
use gpu_dra_crds::NodeAllocationStateStatus;

use self::original::Original;
use self::report::{Report, Verdict};
use crate::host::{Installation, scan_all};
use crate::inspect;
use crate::options::{Options, Selftest};

pub fn run(options: &Options, arguments: &Selftest) -> anyhow::Result<()> {
    let mut report = Report::new(arguments.output);
    // An agent that started after the GPUs were read could give one away under the test.
    let lock = arguments.gpu.as_ref().map(|_| options.store().try_lock()).transpose()?;
    files::check_hook(options, &mut report);
    runtime::check(options, &mut report);
    match options.load_driver() {
        Err(failure) => report.add("driver", Verdict::Failed.because(failure.message)),
        Ok(driver) => {
            let scans = scan_all(&driver, options.nvml_timeout());
            let status = inspect::look(options, &driver, scans.clone())?;
            let scans: Vec<_> = scans.into_iter().flatten().collect();
            check_driver(&driver, &status, &scans, &mut report);
            files::check_libraries(&driver, &mut report);
            files::check_device_nodes(options, &driver, &scans, &mut report);
            smi::compare(&options.host(), &driver, &scans, &mut report);
            match arguments.gpu.as_deref().zip(lock.as_ref()) {
                Some((name, lock)) => {
                    let node =
                        exercise::Node { options, driver: &driver, status: &status, scans: &scans };
                    exercise::run(&node, name, lock.is_some(), &mut report);
                }
                None => Original::report_leftover(options, &mut report),
            }
            report.describe(&driver, &status);
        }
    }
    let failed = report.finish();
    ensure!(failed == 0, "{failed} of the checks failed");
    Ok(())
}

fn check_driver(
    driver: &Installation,
    status: &NodeAllocationStateStatus,
    scans: &[Scan],
    report: &mut Report,
) {
    let (file, driver) = (driver.nvml_file.display(), &driver.driver);
    let loaded =
        format!("driver {} with CUDA {}, from {file}", driver.version, driver.cuda_version);
    report.add("driver", Verdict::Ok.because(loaded));
    let problem = |condition| status.condition(condition).filter(|it| it.status != "True");
    for (condition, verdict) in
        [("GpusHealthy", Verdict::Failed), ("GpusDescribed", Verdict::Warning)]
    {
        problem(condition).inspect(|it| report.add("gpus", verdict.because(&it.message)));
    }
    let is_usable = |scan: &&Scan| {
        status.gpus().any(|it| it.uuid == scan.info.uuid && it.unavailable.is_none())
    };
    for Scan { info, .. } in scans.iter().filter(is_usable) {
        let found =
            format!("GPU {}, {}, {}, shows no fault", info.index, info.product_name, info.uuid);
        report.add("gpus", Verdict::Ok.because(found));
    }
}
