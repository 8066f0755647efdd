//! Module trees of both generations, and all that they embed: bytecode, graphs, device modules.
#![no_main]

use packrt::{Device, Model};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let blob = [&bytes.len().to_le_bytes(), bytes].concat();
    for module in
        [false, true].into_iter().flat_map(|classic| packrt::fuzzing::decode_blob(&blob, classic))
    {
        let _ = (Model::new(&module, Device::CPU), module.function("absent"));
        for part in module.tree().iter().take(4) {
            let _ = (part.source(), part.function_names().first().map(|name| part.function(name)));
        }
    }
});
