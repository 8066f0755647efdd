//! The graph executor, as a `Model` and as classic clients use it.

use std::collections::BTreeMap;
use std::fs;

use packrt::{DataType, Device, Model, Module, Shape, Tensor, Value, Weights, registry};

use crate::support::{assert_close, assert_fails, fixture, floats, isolated, load, npy, unaligned};

fn data(name: &str) -> Tensor {
    npy(fixture(&format!("classic/data/mlp.{name}.npy")))
}

fn check(outputs: &[Tensor]) {
    assert_eq!(outputs.len(), 2);
    outputs
        .iter()
        .zip(["out0", "out1"])
        .for_each(|(output, name)| assert_close(output, &data(name), 1e-6, name));
}

fn graph_json() -> String {
    fs::read_to_string(fixture("classic/mlp.graph.json")).unwrap()
}

fn weights() -> Weights {
    Weights::load(fixture("classic/mlp.params")).unwrap()
}

#[test]
fn every_form_gives_tvms_result_and_reports_its_ports() {
    let three_files = Model::from_graph(
        &load("classic/mlp.so"),
        format!("\u{feff}{}", graph_json().replace('\n', "\r\n")),
        Device::CPU,
    );
    let embedded = |name| Model::new(&load(name), Device::CPU);
    for model in [
        embedded("classic/mlp_factory.so"),
        embedded("classic/mlp_linked_factory.so"),
        three_files.unwrap().with_weights(&weights()),
    ] {
        let model = model.unwrap();
        check(&model.call::<Vec<Tensor>>("main", (data("data"),)).unwrap());
        check(
            &model
                .call_named::<Vec<Tensor>>("main", &[("data", unaligned(&data("data")))])
                .unwrap(),
        );
        let signature = model.signature("main").unwrap();
        let [input] = &signature.inputs[..] else { panic!("{signature:?}") };
        assert_eq!((&*input.name, input.type_name()), ("data", Some("float32[2, 8, 8]".into())));
        assert_eq!(signature.outputs[1].type_name().unwrap(), "float32[2, 10]");
        assert_fails(
            model.call::<Value>("main", (floats(&[0.0; 128]),)),
            "ValueError",
            &["`data`", "[2, 8, 8]", "[128]"],
        );
        assert_fails(model.call::<Value>("main", ()), "TypeError", &["data", "got 0"]);
    }
}

#[test]
fn the_older_name_of_the_factory_loads() {
    let mut bytes = fs::read(fixture("classic/mlp_factory.so")).unwrap();
    let at = bytes.windows(20).position(|window| window == b"GraphExecutorFactory").unwrap();
    // The name is a byte shorter; the blob's own length then leaves one byte unread.
    let end = at
        + bytes[at..].windows(12).position(|window| window == b"_import_tree").unwrap()
        + 12
        + 48;
    bytes[at - 8] = 19;
    bytes[at..at + 19].copy_from_slice(b"GraphRuntimeFactory");
    bytes.copy_within(at + 20..end, at + 19);
    // SAFETY: only the blob of our fixture was changed.
    let model = Model::new(&unsafe { Module::from_bytes(&bytes) }.unwrap(), Device::CPU).unwrap();
    check(&model.call::<Vec<Tensor>>("main", (data("data"),)).unwrap());
}

#[test]
fn calls_never_copy_a_large_weight() {
    isolated(|| {
        let json = r#"{"nodes": [{"op": "null", "name": "w"}, {"op": "tvm_op", "name": "y",
            "inputs": [[0, 0]], "attrs": {"func_name": "use"}}], "arg_nodes": [0], "heads": [[1, 0]],
            "node_row_ptr": [0, 1, 2], "attrs": {"dltype": ["", ["uint8", "uint8"]],
            "shape": ["", [[16777216], [1]]], "storage_id": ["", [0, 1]]}}"#;
        let library = Module::from_functions(
            "library",
            [("use", packrt::Function::packed(|_| Ok(packrt::Value::NONE)))],
        );
        let weight = Tensor::zeros::<u8>([16 << 20], Device::CPU).unwrap();
        let model = Model::from_graph(&library, json, Device::CPU).unwrap();
        let model = model.with_weights(&[("w", weight)].into_iter().collect()).unwrap();
        let work = || (0..20).for_each(|_| drop(model.call::<Tensor>("main", ()).unwrap()));
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert!(Device::CPU.memory_stats().unwrap().peak < 17 << 20);
    });
}

#[test]
fn weights_are_shared_checked_and_listed_when_unused() {
    isolated(|| {
        let (bare, mut weights) = (
            Model::from_graph(&load("classic/mlp.so"), graph_json(), Device::CPU).unwrap(),
            weights(),
        );
        assert_eq!(bare.signature("main").unwrap().inputs.len(), 1 + weights.len());
        weights.insert("surplus", floats(&[]));
        let before = Device::CPU.memory_stats().unwrap().in_use;
        let models: Vec<_> = (0..4).map(|_| bare.with_weights(&weights).unwrap()).collect();
        assert_eq!(
            (Device::CPU.memory_stats().unwrap().in_use, models[0].unused_weights()),
            (before, &["surplus".to_owned()][..])
        );
        let work = || {
            (0..100).for_each(|_| {
                check(&models[0].call::<Vec<Tensor>>("main", (data("data"),)).unwrap())
            })
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert!(weights.get("p0").unwrap().is_read_only());
        assert_eq!(Device::CPU.memory_stats().unwrap().staged, 0);
        weights.insert("p0", floats(&[1.0]));
        assert_fails(bare.with_weights(&weights), "ValueError", &["`p0`", "float32[1]"]);
    });
}

#[test]
fn outputs_land_in_the_callers_tensors_even_when_they_alias() {
    let model = Model::new(&load("classic/pair_factory.so"), Device::CPU).unwrap();
    let values = |tensors: [&Tensor; 2]| tensors.map(|tensor| tensor.to_vec::<f32>().unwrap());
    let (x, same, more) =
        (floats(&[1.0; 2]), floats(&[0.0; 2]), floats(&[0.0; 4]).as_strided([2], [2], 0).unwrap());
    let returned: (Tensor, Tensor) = model.call("main", (&x,)).unwrap();
    assert_eq!(values([&returned.0, &returned.1]), [[1.0; 2], [2.0; 2]]);
    model.call::<()>("main", (&x, &same, &more)).unwrap();
    assert_eq!(values([&same, &more]), [[1.0; 2], [2.0; 2]]);
    model.call::<()>("main", (&x, &same, &x)).unwrap();
    assert_eq!(values([&same, &x]), [[1.0; 2], [2.0; 2]]);
}

fn executor(factory: &Module) -> Module {
    factory.function("default").unwrap().call((Device::CPU,)).unwrap()
}

fn run(executor: &Module) -> Vec<Tensor> {
    executor.function("set_input").unwrap().run(("data", data("data"))).unwrap();
    executor.function("run").unwrap().run(()).unwrap();
    (0..2).map(|index| executor.function("get_output").unwrap().call((index,)).unwrap()).collect()
}

#[test]
fn an_executors_change_to_a_weight_stays_its_own() {
    let factory = load("classic/mlp_factory.so");
    let (first, second) = (executor(&factory), executor(&factory));
    let weight: Tensor = first.function("get_input").unwrap().call(("p0",)).unwrap();
    weight.write::<f32>().unwrap().fill(0.0);
    assert_ne!(run(&first)[0].to_bytes().unwrap(), data("out0").to_bytes().unwrap());
    check(&run(&second));
    let info: BTreeMap<String, Value> =
        second.function("get_input_info").unwrap().call(()).unwrap();
    assert_eq!(
        info["shape"].get::<BTreeMap<&str, Shape>>().unwrap(),
        [("data", Shape::new([2, 8, 8]))].into()
    );
}

#[test]
fn executors_share_params_and_borrow_tensors() {
    let (create, blob) = (
        registry::get("tvm.graph_executor.create").unwrap(),
        fs::read(fixture("classic/mlp.params")).unwrap(),
    );
    let [owner, sharer]: [Module; 2] =
        [(); 2].map(|()| create.call((graph_json(), load("classic/mlp.so"), 1, 0)).unwrap());
    owner.function("load_params").unwrap().run((&blob[..],)).unwrap();
    sharer.function("share_params").unwrap().run((&owner, &blob[..])).unwrap();
    let address = |executor: &Module| {
        executor.function("get_input").unwrap().call::<Tensor>(("p0",)).unwrap().as_ptr()
    };
    assert_eq!(address(&owner), address(&sharer));
    check(&run(&sharer));

    let pair = executor(&load("classic/pair_factory.so"));
    let (x, outputs) = (floats(&[0.0; 2]), [floats(&[0.0; 2]), floats(&[0.0; 2])]);
    pair.function("set_input_zero_copy").unwrap().run(("x", &x)).unwrap();
    (0..2).for_each(|index| {
        pair.function("set_output_zero_copy").unwrap().run((index, &outputs[index])).unwrap()
    });
    x.copy_from_slice(&[1.0f32; 2]).unwrap();
    pair.function("run").unwrap().run(()).unwrap();
    assert_eq!(outputs.map(|output| output.to_vec::<f32>().unwrap()), [[1.0; 2], [2.0; 2]]);
}

#[test]
fn a_graph_is_checked_against_its_library_and_device() {
    assert_fails(
        Model::from_graph(&load("classic/half.so"), graph_json(), Device::CPU),
        "NotImplementedError",
        &["fused_nn_softmax", "dense_pack"],
    );
    assert_fails(
        Model::new(&load("classic/mlp_opencl_factory.so"), Device::CPU),
        "ValueError",
        &["opencl", "cpu"],
    );
}

#[test]
fn set_input_refuses_another_type_or_order_of_the_same_size() {
    let set_input = executor(&load("classic/mlp_factory.so")).function("set_input").unwrap();
    let set = |shape: &[usize], dtype| {
        set_input.run(("data", Tensor::zeros_of(shape, dtype, Device::CPU).unwrap()))
    };
    assert_fails(set(&[2, 8, 8], DataType::I32), "ValueError", &["float32[2, 8, 8]", "int32"]);
    assert_fails(set(&[8, 8, 2], DataType::F32), "ValueError", &["[2, 8, 8]", "[8, 8, 2]"]);
    // These leave no doubt about the order.
    set(&[128], DataType::F32).unwrap();
    set(&[1, 2, 8, 8], DataType::F32).unwrap();
}
