//! Linker settings for the command.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_VENDOR").is_ok_and(|vendor| vendor == "apple") {
        // Only libraries that are loaded later use TVM's symbols, so the linker would drop them.
        println!("cargo::rustc-link-arg-bins=-Wl,-export_dynamic");
    }
}
