//! Names of types, devices and cache keys, server URLs, message templates, and `.tvm_meta.json`.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use packrt::device::cache::{Key, Redis};
use packrt::{DataType, Device, Module, registry};

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kernels.cl"), "// Function: a\nkernel void a() {}").unwrap();
    folder
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(dtype) = text.parse::<DataType>() {
        assert_eq!(dtype.to_string().parse::<DataType>().unwrap(), dtype);
    }
    if let Ok(device) = text.parse::<Device>() {
        assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    }
    // Making a store sends nothing.
    let _ = (text.parse::<Key>(), Redis::new(text));
    let _ = registry::get("relax.run.assert_op").unwrap().run((false, text, 1, "two"));
    if text.starts_with("{\"") {
        fs::write(FOLDER.path().join("kernels.tvm_meta.json"), text).unwrap();
        let path = FOLDER.path().join("kernels.cl");
        // SAFETY: the module is only read, and never launched.
        let load = unsafe { registry::get_unchecked("runtime.ModuleLoadFromFile") }.unwrap();
        if let Ok(module) = load.call::<Module>((path.to_str(),)) {
            module.function_names().iter().for_each(|name| _ = module.function(name));
        }
    }
});
