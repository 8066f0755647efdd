//! Runs the `packrt` command, which `PACKRT_TEST_COMMAND` names, on a device.
#![allow(dead_code, reason = "each test program uses a part")]

use std::path::Path;
use std::process::Command;

use crate::support::{assert_close, fixture, npy};

/// The command, with its program cache in `cache`.
pub fn packrt(cache: &Path) -> Command {
    let mut command = Command::new(std::env::var_os("PACKRT_TEST_COMMAND").expect("the command"));
    command.env("PACKRT_CACHE_DIR", cache);
    command
}

/// What a command prints. It must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.stderr(std::process::Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    // Validation layers print here too, and the group's script looks for them.
    println!("{printed}");
    printed
}

/// Runs one of the exporter's cases on the first device of `kind`, and checks its result.
pub fn run_case(command: &mut Command, kind: &str, case: &str) {
    let data = |part: &str| fixture(&format!("gpu/data/{case}.{part}.npy"));
    let (folder, expected) = (tempfile::tempdir().unwrap(), npy(data("out")));
    command.arg("run").arg(fixture(&format!("gpu/{kind}/{case}.so")));
    command.args(["--device", &format!("{kind}:0"), "--out"]).arg(folder.path());
    for input in (0..).map(|index| data(&format!("in{index}"))).take_while(|path| path.exists()) {
        match npy(&input) {
            scalar if scalar.shape().is_empty() => {
                command.arg(format!("{:?}", scalar.to_vec::<f32>().unwrap()[0]))
            }
            _ => command.arg(input),
        };
    }
    if case != "mlp" {
        let extents: Vec<_> = expected.shape().iter().map(usize::to_string).collect();
        command.args([&format!("out:float32:{}", extents.join("x")), "--function", case]);
    }
    output(command);
    assert_close(&npy(folder.path().join("0.npy")), &expected, 1e-5, case);
}

/// Runs every case twice, the second time from the program cache, and then clears that.
pub fn run_all_cases(kind: &str) {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path();
    let round = || {
        // All at once, and two of them for the same entry.
        std::thread::scope(|scope| {
            for case in ["vadd", "vadd", "scale", "polynomial", "two_stage", "matmul", "mlp"] {
                scope.spawn(move || run_case(&mut packrt(cache), kind, case));
            }
        });
        // Compiling a program again would replace its file.
        let files = std::fs::read_dir(cache).unwrap().map(Result::unwrap);
        let mut inodes: Vec<_> =
            files.map(|file| std::os::unix::fs::DirEntryExt::ino(&file)).collect();
        inodes.sort();
        inodes
    };
    let stored = round();
    assert_eq!(round(), stored);
    let listing = output(packrt(cache).arg("cache"));
    assert!(
        listing.contains("vadd_kernel") && listing.contains(&format!("{} entries", stored.len()))
    );
    output(packrt(cache).args(["cache", "clear"]));
    assert_eq!(std::fs::read_dir(cache).unwrap().count(), 0);
    assert!(output(packrt(cache).arg("devices")).contains(&format!("{kind}:0")));
}
