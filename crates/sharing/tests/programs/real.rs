//! Each test here runs against the stand-in and against NVIDIA's real MPS, which answers without a GPU.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use dev_cluster::tools::NvidiaDriver;
use dev_cluster::{check_root, or_skip};
use nvml_sim::{Layout, Spec};
use serde_json::json;

use crate::{CONTROL, Node, SERVER, mps};

impl Node {
    fn with_real(driver: &NvidiaDriver) -> Self {
        let mut node = Self::new();
        let files = [(CONTROL, "usr/bin"), (SERVER, "usr/sbin")];
        node.programs.files =
            files.map(|(name, folder)| (name, driver.root.join(folder).join(name))).into();
        node.programs.libraries =
            [("libcuda.so.1".into(), driver.libraries.join("libcuda.so.1"))].into();
        node
    }
}

fn real_drivers() -> Option<Vec<NvidiaDriver>> {
    or_skip(check_root("MPS").and_then(|()| {
        NvidiaDriver::BRANCHES.into_iter().map(NvidiaDriver::fetch_to_run_here).collect()
    }))
}

fn on_each_daemon(test: impl Fn(&mut Node)) {
    let Some(drivers) = real_drivers() else { return };
    test(&mut Node::with(Spec::new().driver("550.163.01")));
    for driver in drivers {
        println!("with {}", driver.root.display());
        test(&mut Node::with_real(&driver));
    }
}

#[test]
fn the_stand_in_answers_as_the_real_daemons_do() {
    on_each_daemon(|node| {
        let uuid = node.uuid(0);
        node.apply("a", &json!({"strategy": "MPS"}), &[&uuid]).unwrap();
        for (line, answer) in [
            ("get_default_active_thread_percentage", "100.0\n"),
            ("set_default_active_thread_percentage 40", "40.0\n"),
            ("set_default_active_thread_percentage 101", "40.0\n"),
            (&format!("set_default_device_pinned_mem_limit {uuid} 512M"), ""),
            ("get_default_device_pinned_mem_limit 0", ""),
            ("set_default_device_pinned_mem_limit 0 1023M", ""),
            ("get_default_device_pinned_mem_limit 0", "1023M\n"),
            ("set_default_device_pinned_mem_limit 31 2047M", ""),
            ("get_default_device_pinned_mem_limit 31", "1G\n"),
            ("set_default_device_pinned_mem_limit 32 1G", ""),
            ("get_default_device_pinned_mem_limit 32", ""),
            ("get_server_list", ""),
            ("set_everything 1", "Unknown command \"set_everything\"\n"),
        ] {
            assert_eq!(node.ask("a", line), answer, "{line}");
        }
    });
}

#[test]
fn d2_each_limit_reads_back_for_its_own_device_and_a_stop_leaves_nothing() {
    on_each_daemon(|node| {
        let mut sharing = mps(35);
        sharing["mpsConfig"]["defaultPerDevicePinnedMemoryLimit"]["2"] = "3584Mi".into();
        node.apply("a", &sharing, &[&node.uuid(2), &node.uuid(0), &node.uuid(1)]).unwrap();

        let limits =
            [0, 1, 2].map(|it| node.ask("a", &format!("get_default_device_pinned_mem_limit {it}")));
        assert_eq!(limits, ["512M\n", "2G\n", "3G\n"]);
        assert_eq!(node.ask("a", "get_default_active_thread_percentage"), "35.0\n");
        assert!(node.host.mps_is_running("a").unwrap());
        node.host.stop_mps("a").unwrap();
        node.assert_nothing_is_left();
    });
}

#[test]
fn d3_a_limit_that_the_daemon_refuses_or_ignores_fails_the_claim_and_leaves_no_daemon() {
    on_each_daemon(|node| {
        let (real, wrapper) =
            (node.programs.files[CONTROL].clone(), node.machine.driver_root().join(CONTROL));
        node.programs.files.insert(CONTROL, wrapper.clone());
        for (edit, expected) in [
            ("s/^set_default_device/new/", "Unknown command"),
            ("s/limit 0 /limit 99 /", "with \"\""),
        ] {
            let real = format!("'{}'", real.display());
            let script = format!(
                "#!/bin/sh\n[ $# = 0 ] || exec {real} \"$@\"\n/bin/sed '{edit}' | {real}\n"
            );
            fs::write(&wrapper, script).unwrap();
            fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();

            let error = node.apply("a", &mps(50), &[&node.uuid(0)]).unwrap_err();

            assert!(error.unsupported && error.message.contains(expected), "{error}");
            assert!(!node.host.mps_is_running("a").unwrap() && node.processes().is_empty());
        }
    });
}

#[test]
fn the_daemon_of_an_earlier_release_goes_on_and_gets_the_limit_that_it_lacks() {
    on_each_daemon(|node| {
        let (uuid, file) = (node.uuid(0), node.host.folder.join("a/ready-1"));
        node.apply("a", &json!({"strategy": "MPS"}), &[&uuid]).unwrap();
        let daemon = fs::read_to_string(&file).unwrap().lines().next().unwrap().to_owned();
        let released = format!(
            "{daemon}\n{uuid}\nset_default_active_thread_percentage 50\n\
             set_default_device_pinned_mem_limit {uuid} 512M"
        );
        fs::write(&file, &released).unwrap();

        node.apply("a", &mps(50), &[&uuid]).unwrap();

        assert_eq!(fs::read_to_string(file).unwrap(), released);
        assert_eq!(node.ask("a", "get_default_device_pinned_mem_limit 0"), "512M\n");
    });
}

#[test]
fn f31_multi_user_is_applied_where_the_driver_has_it_and_refused_with_the_remedy_elsewhere() {
    let with = |multi_user| json!({"strategy": "MPS", "mpsConfig": {"multiUser": multi_user}});
    on_each_daemon(|node| {
        let error = node.apply("a", &with(true), &[&node.uuid(0)]).unwrap_err();
        assert!(
            error.unsupported && error.message.contains("upgrade the driver, or remove multiUser"),
            "{error}"
        );
        node.apply("a", &with(false), &[&node.uuid(0)]).unwrap();
    });
    let Some(node) = Node::for_mps() else { return };
    for multi_user in [true, false] {
        node.apply("a", &with(multi_user), &[&node.uuid(0)]).unwrap();
        assert!(node.processes().iter().map(|it| it.is_multi_user).eq([multi_user]));
    }
}

/// Makes the node's programs run in its driver root, as they do under the GPU Operator.
fn move_into_the_root(node: &mut Node) {
    let root = node.machine.driver_root().to_owned();
    for file in node.programs.files.values_mut().chain(node.programs.libraries.values_mut()) {
        *file = Path::new("/").join(file.strip_prefix(&root).unwrap());
    }
    node.programs.root = Some(root);
}

#[test]
fn d10_a_server_for_a_user_that_is_not_root_starts_only_inside_the_drivers_container() {
    let Some(_) = real_drivers() else { return };
    let mut node = Node::with(Spec::new().layout(Layout::GpuOperator));
    node.apply("outside", &mps(50), &[&node.uuid(0)]).unwrap();
    move_into_the_root(&mut node);
    node.apply("inside", &mps(50), &[&node.uuid(1)]).unwrap();

    node.host.try_mps_server("outside", 1001).unwrap_err();
    node.host.try_mps_server("inside", 1001).unwrap();

    assert!(node.host.mps_edits("inside").unwrap().mounts[1].0.join("cuda.shm.stand-in").exists());
    ["outside", "inside"].iter().for_each(|claim| node.host.stop_mps(claim).unwrap());
    node.assert_nothing_is_left();
    assert_eq!(fs::read_dir(node.machine.driver_root().join("tmp")).unwrap().count(), 0);
}

#[test]
fn d4_d10_the_real_server_is_found_in_sbin_and_loads_libcuda_as_its_user_inside_the_container() {
    for driver in real_drivers().into_iter().flatten() {
        let real = Node::with_real(&driver).programs.clone();
        let mut node = Node::with(Spec::new().layout(Layout::GpuOperator));
        let root = node.machine.driver_root().to_owned();
        let copy = |file: &Path, place: &Path| {
            let copy = root.join(place.strip_prefix("/").unwrap());
            fs::create_dir_all(copy.with_file_name("")).unwrap();
            let _ = fs::remove_file(&copy);
            fs::copy(file, &copy).map(|_| copy).unwrap()
        };
        let needed =
            Command::new("ldd").args(real.files.values().chain(real.libraries.values())).output();
        let needed = String::from_utf8(needed.unwrap().stdout).unwrap();
        for library in
            needed.split_whitespace().filter(|it| it.starts_with('/') && !it.ends_with(':'))
        {
            copy(library.as_ref(), library.as_ref());
        }
        let place = |file: &Path| Path::new("/").join(file.strip_prefix(&driver.root).unwrap());
        node.programs.files =
            real.files.iter().map(|(name, it)| (*name, copy(it, &place(it)))).collect();
        node.programs.libraries =
            real.libraries.iter().map(|(name, it)| (name.clone(), copy(it, &place(it)))).collect();
        move_into_the_root(&mut node);
        node.apply("a", &mps(50), &[&node.uuid(0)]).unwrap();

        let error = node.host.try_mps_server("a", 1001).unwrap_err();

        // Only libcuda can say this.
        assert!(error.message.contains("no CUDA-capable device is detected"), "{error}");
        node.host.stop_mps("a").unwrap();
        node.assert_nothing_is_left();
    }
}
