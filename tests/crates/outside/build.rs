//! Packs TVM's system-library objects into an archive for `src/bin/linked.rs`, and builds the library
//! that `src/bin/extended.rs` loads.

use std::process::Command;

fn main() {
    let (fixtures, out) = (std::env::var("FIXTURES").unwrap(), std::env::var("OUT_DIR").unwrap());
    let run =
        |command: &mut Command| assert!(command.current_dir(&fixtures).status().unwrap().success());
    // LLD never runs `.ctors`, where classic TVM puts its constructor.
    let classic = format!("{out}/classic.o");
    run(Command::new("objcopy").args([
        "--rename-section",
        ".ctors=.init_array",
        "classic/kernels_sys.o",
        &classic,
    ]));
    let modern = ["system_kernels.o", "system_mlp/lib0.o", "system_mlp/mlp_devc.o"]
        .map(|name| format!("modern/{name}"));
    run(Command::new("ar").args(["crs", &format!("{out}/libmodels.a"), &classic]).args(modern));
    println!("cargo::rustc-link-search={out}");

    let framed = |bytes: &[u8]| [&bytes.len().to_le_bytes(), bytes].concat();
    let one_module = [2u64, 0, 0, 0].map(u64::to_le_bytes).concat();
    let blob = framed(&[one_module, framed(b"outside.Greeter"), framed(b"hello")].concat());
    let (bytes, source) = (format!("{blob:?}").replace(['[', ']'], ""), format!("{out}/greeter.c"));
    std::fs::write(&source, format!("const char __tvm_ffi__library_bin[] = {{{bytes}}};")).unwrap();
    run(Command::new("cc").args(["-shared", "-fPIC", &source, "-o", &format!("{out}/greeter.so")]));
}
