//! Small input that asks for a great deal is refused, within caps on memory and time.

use std::fs;

use packrt::{Device, Function, Model, Module, Tensor, Value, Weights, registry};

use super::blobs::{CONTEXT, module, numbers, program_calling, text};
use crate::caps::capped;
use crate::support::{assert_fails, compile_c, library_with_blob, load, try_load};

fn graph_with(name: &str, heads: usize) -> packrt::Result<Model> {
    let heads = vec!["[0,0]"; heads].join(",");
    let json = format!(
        r#"{{"nodes": [{{"op": "null", "name": "{name}"}}], "arg_nodes": [0], "heads": [{heads}],
        "node_row_ptr": [0, 1], "attrs": {{"dltype": ["", ["int8"]], "shape": ["", [[1]]],
        "storage_id": ["", [0]]}}}}"#
    );
    Model::from_graph(&load("classic/mlp.so"), json, Device::CPU)
}

#[test]
fn names_in_a_graph() {
    capped(|| {
        graph_with(&"x".repeat(1 << 16), 2).unwrap();
        assert_fails(graph_with(&"x".repeat((1 << 16) + 1), 1), "ValueError", &["65536"]);
        assert_fails(graph_with(&"x".repeat(1 << 16), 100_000), "ValueError", &["names"]);
    });
}

#[test]
fn the_size_of_json() {
    capped(|| {
        let library = load("classic/mlp.so");
        for (json, limit) in [
            (format!("[{}0]", r#"{"":0},"#.repeat(2 << 20)), "524288 objects"),
            (format!("[{}0]", "[0],".repeat(3 << 20)), "4194304 keys and values"),
            (" ".repeat((256 << 20) + 1), "268435456 bytes"),
        ] {
            assert_fails(Model::from_graph(&library, json, Device::CPU), "ValueError", &[limit]);
        }
    });
}

#[test]
fn names_and_ranks_in_weight_files() {
    capped(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("w.params");
        let save = |name: &str| {
            let tensor = Tensor::zeros::<u8>([1; 64], Device::CPU).unwrap();
            Weights::from_iter([(name, tensor)]).save(&path).unwrap();
            fs::read(&path).unwrap()
        };
        let mut bytes = save("a");
        assert_eq!(Weights::load(&path).unwrap().get("a").unwrap().shape().len(), 64);
        bytes[65] += 1;
        fs::write(&path, bytes).unwrap();
        assert_fails(Weights::load(&path), "ValueError", &["65 axes"]);
        let longest = "x".repeat(1 << 16);
        save(&longest);
        assert!(Weights::load(&path).unwrap().get(&longest).is_some());
        let too_long = Weights::from_iter([(longest + "x", Tensor::from_slice(&[1], []).unwrap())]);
        assert_fails(too_long.save(&path), "ValueError", &["65537"]);
        let header = [&fs::read(&path).unwrap()[..24], &text(&"x".repeat(65537))].concat();
        fs::write(&path, header).unwrap();
        assert_fails(Weights::load(&path), "ValueError", &["65537"]);
    });
}

#[test]
fn a_shard_that_is_listed_again_and_again() {
    capped(|| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("shard"), vec![0; 16 << 20]).unwrap();
        std::os::unix::fs::symlink(".", folder.path().join("loop")).unwrap();
        for step in ["", "./", "loop/"] {
            let listing = |index: usize| {
                let (path, bytes) = (step.repeat(index % 30) + "shard", 16 << 20);
                serde_json::json!({"dataPath": path, "format": "raw-shard", "nbytes": bytes,
                    "records": [{"name": index.to_string(), "shape": [bytes], "dtype": "uint8",
                    "format": "raw", "nbytes": bytes, "byteOffset": 0}]})
            };
            let index = serde_json::json!({"records": (0..1000).map(listing).collect::<Vec<_>>()});
            fs::write(folder.path().join("ndarray-cache.json"), index.to_string()).unwrap();
            assert_fails(Weights::load(folder.path()), "ValueError", &["listed twice"]);
        }
    });
}

#[test]
fn a_module_tree_whose_symbol_has_no_size() {
    let folder = tempfile::tempdir().unwrap();
    let (path, name) = (folder.path().join("unsized.so"), "__tvm_ffi__library_bin");
    let tree = [numbers(&[0, 0]), numbers(&[]), text("_lib")].concat();
    let bytes = tree.iter().map(u8::to_string).collect::<Vec<_>>().join(",");
    let stating = |len: usize| {
        let assembly = format!(".data; .globl {name}; {name}: .quad {len}; .byte {bytes}");
        compile_c(&format!("__asm__({assembly:?});"), &path, &[]);
        try_load(&path)
    };
    assert_eq!(stating(tree.len()).unwrap().kind(), "library");
    assert_fails(stating(1 << 40), "ValueError", &["module tree", "out of range"]);
}

#[test]
fn a_chain_of_constant_loaders_is_searched_once() {
    capped(|| {
        let rows: Vec<_> = (0..100).chain([99]).collect();
        let loaders = module("const_loader", &[0; 32]).repeat(100);
        let tree = library_with_blob(&[numbers(&rows), numbers(&rows[1..100]), loaders].concat());
        assert_fails(tree.unwrap().function("absent"), "KeyError", &["absent"]);
    });
}

#[test]
fn registers_count_across_closures() {
    capped(|| {
        let call_main = [1, 0, 1, 3, CONTEXT, 3 << 56, 0];
        let endless =
            program_calling(&["vm.builtin.invoke_closure"], 1, 1 << 22, &[&call_main, &[2, 0]]);
        let model = Model::new(&endless.unwrap(), Device::CPU).unwrap();
        assert_fails(model.call::<i64>("main", (7,)), "RecursionError", &["16777216 registers"]);
        assert_fails(program_calling(&[], 65, 65, &[&[2, 0]]), "ValueError", &["65 arguments"]);
    });
}

#[test]
fn tuples_that_double_or_nest_too_deeply() {
    capped(|| {
        let mut code = vec![&[1, 0, 1, 2, 0, 0][..]; 60];
        code.push(&[2, 0]);
        let doubling = program_calling(&["vm.builtin.make_tuple"], 1, 1, &code).unwrap();
        let model = Model::new(&doubling, Device::CPU).unwrap();
        assert_fails(model.call::<Value>("main", (7,)), "ValueError", &["16777216 items"]);
        let nested = (0..130).fold(Value::NONE, |inner, _| Value::new((inner,)).unwrap());
        assert_fails(model.call::<Value>("main", (nested,)), "RecursionError", &["128"]);
    });
}

#[test]
fn long_chains_of_closures_and_imports_overflow_no_stack() {
    capped(|| {
        let wrap = registry::get("vm.builtin.make_closure").unwrap();
        let chain = (0..200_000).fold(Function::new(|| 1), |inner, _| wrap.call((inner,)).unwrap());
        assert_fails(chain.run(()), "RecursionError", &["closure"]);
        let empty = || Module::from_functions::<&str>("empty", []);
        let root = empty();
        (0..200_000).fold(root.clone(), |parent, _| {
            let child = empty();
            parent.import(&child).map(|()| child).unwrap()
        });
        assert_eq!(root.tree().len(), 200_001);
    });
}
