//! `.params`, safetensors, and a tensor cache's index beside real shards.
#![no_main]

use std::fs;
use std::sync::LazyLock;

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/fixtures/modern/weights/cache-bf16"
    ))
    .unwrap()
    .flatten()
    {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path =
        FOLDER.path().join(if bytes.starts_with(b"{") { "tensor-cache.json" } else { "weights" });
    fs::write(&path, bytes).unwrap();
    let _ = packrt::Weights::load(path);
});
