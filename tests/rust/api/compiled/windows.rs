//! What is particular to loading on Windows.

use std::fs;

use packrt::{Device, Model, Tensor};

use crate::support::{assert_fails, fixture, floats, isolated_with, load, try_load};

#[test]
fn a_missing_dependency_is_named() {
    let folder = tempfile::Builder::new().prefix("mes modèles ").tempdir().unwrap();
    let add = |name| fs::copy(fixture(name), folder.path().join(name)).unwrap();
    let open = || try_load(folder.path().join("dependent.dll"));
    add("dependent.dll");
    assert_fails(open(), "RuntimeError", &["mes modèles", "dependency outer.dll"]);
    add("outer.dll");
    assert_fails(open(), "RuntimeError", &["outer.dll, which needs inner.dll"]);
    add("inner.dll");
    assert_eq!(open().unwrap().function("answer").unwrap().call::<i64>(()).unwrap(), 42);
}

#[test]
fn another_systems_library_is_told_apart() {
    let hint = ["a Linux library", "--target x86_64-windows"];
    assert_fails(try_load(fixture("linux.so")), "ValueError", &hint);
}

#[test]
fn generated_code_is_unloaded_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let files = |folder: &std::path::Path| fs::read_dir(folder).unwrap().count();
    isolated_with(&[("TMP", folder.path().to_str().unwrap())], || {
        let count = || files(&std::env::temp_dir()) - 1; // less the `folder` of this process
        for name in ["classic/kernels.so", "modern/kernels.so", "modern/mlp.so"] {
            let module = load(name);
            assert_eq!(count(), 1, "{name}");
            drop(module);
            assert_eq!(count(), 0, "{name}");
        }
        let model = Model::new(&load("modern/described.so"), Device::CPU).unwrap();
        let ids = Tensor::from_slice(&[3i64], [1, 1]).unwrap();
        let (rows, _): (Tensor, Tensor) = model.call("main", (ids, floats(&[2.0]))).unwrap();
        assert_eq!((rows.to_vec::<f32>().unwrap(), count()), (vec![6.0, 60.0], 0));
        std::mem::forget((model, load("modern/c_kernel.so")));
    });
    assert_eq!(files(folder.path()), 0);
}
