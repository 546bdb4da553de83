//! `nvidia-cdi-hook`: refuses what the real one would refuse, and changes nothing.

use crate::Result;

pub fn run(arguments: &[&str]) -> Result<()> {
    if arguments == ["--help"] {
        let commands = [
            "update-ldcache",
            "create-symlinks",
            "enable-cuda-compat",
            "disable-device-node-modification",
        ];
        println!("COMMANDS:\n   {}", commands.join("\n   "));
        return Ok(());
    }
    check(arguments)?;
    if !std::io::read_to_string(std::io::stdin())?.contains("\"bundle\"") {
        return Err("no container state on stdin: this must run as an OCI hook".into());
    }
    Ok(())
}

fn check(arguments: &[&str]) -> Result<()> {
    let (command, flags) = arguments.split_first().ok_or("no command given")?;
    let mut flags = flags.iter().copied();
    let (known, valid): (&str, fn(&str) -> bool) = match *command {
        "create-symlinks" => ("--link", |link| {
            link.split_once("::").is_some_and(|(target, link)| {
                !target.is_empty() && link.starts_with('/') && !link.contains("::")
            })
        }),
        "update-ldcache" => ("--folder", |folder| folder.starts_with('/')),
        "enable-cuda-compat" => ("--host-driver-version", |version| {
            version.split('.').all(|part| part.parse::<u32>().is_ok())
        }),
        "disable-device-node-modification" => ("", |_| false),
        unknown => return Err(format!("unknown command {unknown:?}").into()),
    };
    while let Some(argument) = flags.next() {
        let (flag, value) = argument
            .split_once('=')
            .map_or_else(|| (argument, flags.next()), |(flag, value)| (flag, Some(value)));
        if flag != known || !value.is_some_and(valid) {
            return Err(format!("{command} does not take {flag:?} with {value:?}").into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_real_command_syntax_is_accepted() {
        let accepts = |line: &str| check(&line.split(' ').collect::<Vec<_>>()).is_ok();
        assert!(accepts("create-symlinks --link libcuda.so.1::/usr/lib64/libcuda.so --link=a::/b"));
        assert!(accepts("update-ldcache --folder /usr/lib64"));
        assert!(accepts("enable-cuda-compat --host-driver-version=580.65.06"));
        assert!(accepts("disable-device-node-modification"));
        for wrong in [
            "hook update-ldcache",
            "update-ldcache --folder",
            "update-ldcache /lib",
            "create-symlinks --link a:/b",
        ] {
            assert!(!accepts(wrong), "{wrong}");
        }
    }
}
