//! ONNX's node tests give TVM's results. `tests/run onnx` compiles them and runs this.

#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;

use packrt::{Device, Model, Value};
use support::{cases, try_load};

#[test]
fn every_node_test_that_tvm_runs_gives_the_same_bits() {
    let root = PathBuf::from(std::env::var_os("PACKRT_TEST_MODELS").expect("PACKRT_TEST_MODELS"));
    let folders = std::fs::read_dir(root.join("cases")).unwrap();
    let names: Vec<_> = folders.map(|folder| folder.unwrap().file_name()).collect();
    let passes = |name: &std::ffi::OsString| {
        let library = try_load(root.join(name).with_extension("so")).unwrap();
        let model = Model::new(&library, Device::CPU).unwrap();
        cases(&root.join("cases").join(name), &Value::NONE)[0].check_model(&model, 0.0);
    };
    let failed: Vec<_> =
        names.iter().filter(|name| std::panic::catch_unwind(|| passes(name)).is_err()).collect();
    println!("{} of {} node tests pass", names.len() - failed.len(), names.len());
    assert!(failed.is_empty(), "{failed:?}");
    assert!(names.len() > 700, "TVM ran too few of the tests");
}
