//! The Relay VM, AOT and classic Relax, against what classic TVM's own runtime recorded.

#[path = "../support/mod.rs"]
mod support;

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use packrt::{
    Cancellation, Device, Model, Module, Shape, Tensor, Value, ValueKind, Weights, npy, registry,
};
use serde::Deserialize;

use support::assert_fails;

#[derive(Deserialize)]
struct Case {
    name: String,
    library: String,
    bytecode: Option<String>,
    weights: Option<String>,
    inputs: Vec<String>,
    outputs: Vec<String>,
}

fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("PACKRT_TEST_EXECUTORS").expect("run `tests/run executors`"))
        .join(name)
}

fn load(name: &str) -> Module {
    // SAFETY: the group has just compiled it.
    unsafe { Module::load(path(name)) }.unwrap()
}

fn model(name: &str) -> Model {
    Model::new(&load(name), Device::CPU).unwrap()
}

fn array(name: &str) -> Tensor {
    npy::read(&mut File::open(path(name)).unwrap(), None).unwrap()
}

fn scalar<T: packrt::Element>(value: T) -> Tensor {
    Tensor::from_slice(&[value], []).unwrap()
}

/// As `leaves` in tools/export/classic/cases.py.
fn leaves(value: Value) -> Vec<Tensor> {
    let ask = |name: &str| registry::get(&format!("runtime.GetADT{name}")).unwrap();
    let (mut pending, mut found) = (vec![value], Vec::new());
    while let Some(value) = pending.pop() {
        match value.kind() {
            ValueKind::Tensor => found.push(value.get().unwrap()),
            ValueKind::Tuple => {
                pending.extend(value.get::<Vec<Value>>().unwrap().into_iter().rev())
            }
            ValueKind::Shape => {
                let extents: Vec<_> =
                    value.get::<Shape>().unwrap().iter().map(|extent| *extent as i64).collect();
                found.push(Tensor::from_slice(&extents, [extents.len()]).unwrap());
            }
            _ => {
                found.extend(
                    Some(ask("Tag").call::<i64>((&value,)).unwrap())
                        .filter(|tag| *tag != 0)
                        .map(scalar),
                );
                let fields = (0..ask("Size").call::<usize>((&value,)).unwrap()).rev();
                pending.extend(fields.map(|at| ask("Fields").call::<Value>((&value, at)).unwrap()));
            }
        }
    }
    found
}

impl Case {
    fn all() -> Vec<Self> {
        serde_json::from_slice(&fs::read(path("cases.json")).unwrap()).unwrap()
    }

    fn model(&self) -> Model {
        let mut module = load(&self.library);
        if let Some(bytecode) = &self.bytecode {
            module = module.with_bytecode(fs::read(path(bytecode)).unwrap()).unwrap();
        }
        let model = Model::new(&module, Device::CPU).unwrap();
        let bind = |file: &String| model.with_weights(&Weights::load(path(file)).unwrap()).unwrap();
        self.weights.as_ref().map_or_else(|| model.clone(), bind)
    }

    /// The kernels are the same, so every bit is.
    fn check(&self, model: &Model, place: impl Fn(Tensor) -> Tensor) {
        let inputs: Vec<_> = self.inputs.iter().map(|name| place(array(name))).collect();
        let found = leaves(
            model.call("main", &inputs).unwrap_or_else(|error| panic!("{}: {error}", self.name)),
        );
        let form =
            |tensor: &Tensor| (tensor.dtype(), tensor.shape().to_vec(), tensor.to_bytes().unwrap());
        let expected = self.outputs.iter().map(|name| form(&array(name)));
        assert!(found.iter().map(form).eq(expected), "{}: got {found:?}", self.name);
    }
}

#[test]
fn every_recorded_call_gives_tvms_result_on_threads_that_share_the_model() {
    let cases = Case::all();
    assert!(cases.len() >= 4);
    for case in cases {
        let model = case.model();
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| case.check(&model, |tensor| tensor));
            }
        });
    }
}

#[test]
fn misaligned_inputs_give_the_same() {
    let misaligned = |tensor: Tensor| {
        let room = Tensor::zeros::<u8>([tensor.byte_len() + 8], Device::CPU).unwrap();
        let view = room.view(tensor.shape(), tensor.dtype(), 8).unwrap();
        view.copy_from(&tensor).map(|()| view).unwrap()
    };
    Case::all().iter().for_each(|case| case.check(&case.model(), misaligned));
}

#[test]
fn the_bytecode_of_older_releases_is_read() {
    let case = Case::all().into_iter().find(|case| case.name == "vm_lists.1").unwrap();
    let kernels = load("vm_lists.so").imports().remove(0);
    for version in ["0.8.0", "0.13.0", "0.14.dev0"] {
        let module =
            kernels.with_bytecode(fs::read(path(&format!("vm_lists-{version}.ro"))).unwrap());
        case.check(&Model::new(&module.unwrap(), Device::CPU).unwrap(), |tensor| tensor);
    }
    let mut bytecode = fs::read(path("vm_lists.ro")).unwrap();
    bytecode[16..20].copy_from_slice(b"0.14");
    case.check(
        &Model::new(&kernels.with_bytecode(&bytecode).unwrap(), Device::CPU).unwrap(),
        |tensor| tensor,
    );
    bytecode[16..20].copy_from_slice(b"0.7.");
    assert_fails(kernels.with_bytecode(&bytecode), "NotImplementedError", &["0.8 to 0.20", "0.7."]);
}

#[test]
fn damaged_bytecode_is_refused_or_harmless() {
    let (kernels, whole) =
        (load("vm_closures.so").imports().remove(0), fs::read(path("vm_closures.ro")).unwrap());
    let mut refused = 0;
    for at in 0..whole.len() {
        assert!(kernels.with_bytecode(&whole[..at]).is_err(), "cut at {at}");
        let mut damaged = whole.clone();
        damaged[at] ^= 0x21;
        let model =
            kernels.with_bytecode(&damaged).and_then(|module| Model::new(&module, Device::CPU));
        refused += usize::from(
            model
                .and_then(|model| model.call::<Value>("main", [scalar(3_f32), scalar(1_f32)]))
                .is_err(),
        );
    }
    assert!(refused * 2 > whole.len(), "{refused}");
}

#[test]
fn an_endless_loop_can_be_stopped() {
    let model = model("vm_loop.so");
    let deadline = Cancellation::at(Instant::now() + Duration::from_millis(20));
    assert_fails(
        deadline.run(|| model.call::<Value>("main", (scalar(i64::MAX),))),
        "TimeoutError",
        &[],
    );
}

#[test]
fn algebraic_data_goes_in_and_out_at_any_length() {
    let model = model("vm_lists.so");
    let chain: Value = model.call("count", (scalar(20_000_i32),)).unwrap();
    let total: Tensor = model.call("total", (&chain,)).unwrap();
    assert_eq!(total.to_vec::<i32>().unwrap(), [200_010_000]);
    let end: Value = model.call("count", (scalar(0_i32),)).unwrap();
    assert_fails(model.call::<Value>("first", (&end,)), "RuntimeError", &["first", "`match`"]);
    assert_fails(model.call::<Value>("total", (scalar(1_i32),)), "TypeError", &["algebraic data"]);
}

#[test]
fn weights_are_bound_by_name() {
    let module =
        load("vm_mlp_apart.so").with_bytecode(fs::read(path("vm_mlp_apart.ro")).unwrap()).unwrap();
    let (bare, data) = (Model::new(&module, Device::CPU).unwrap(), array("vm_mlp.0.in0.npy"));
    assert_fails(bare.call::<Value>("main", (&data,)), "ValueError", &["late-bound", "const_"]);

    let more = Weights::from_iter([("data", data), ("other", scalar(0_u8))]);
    let bound = bare
        .with_weights(&Weights::load(path("vm_mlp_apart.consts")).unwrap())
        .unwrap()
        .with_weights(&more)
        .unwrap();
    assert_eq!(bound.unused_weights(), ["other"]);
    let (logits, _): (Tensor, Tensor) = bound.call("main", ()).unwrap();
    assert_eq!(logits.to_bytes().unwrap(), array("vm_mlp.0.out0.npy").to_bytes().unwrap());
}

#[test]
fn a_result_that_is_a_constant_is_a_copy() {
    let (model, x) = (model("vm_search.so"), array("vm_search.0.in0.npy"));
    let constant = || leaves(model.call("main", (&x,)).unwrap()).remove(3);
    constant().copy_from_slice(&[false, true]).unwrap();
    assert_eq!(constant().to_vec::<bool>().unwrap(), [true, false]);
}

#[test]
fn wrong_inputs_are_errors() {
    let wrong = Tensor::zeros::<f32>([2, 8, 7], Device::CPU).unwrap();
    for library in [
        "vm_mlp.so",
        "aot_mlp.so",
        "aot_pools.so",
        "relax_mlp_bytecode.so",
        "relax_mlp_compiled.so",
    ] {
        let model = model(library);
        assert_fails(model.call::<Value>("main", ()), "TypeError", &["main", "expected"]);
        assert_fails(model.call::<Value>("main", (7,)), "TypeError", &["int"]);
        assert_fails(model.call::<Value>("main", (&wrong,)), "ValueError", &[]);
    }
}

#[test]
fn an_aot_model_names_its_inputs_and_outputs() {
    let model = model("aot_names.so");
    let signature = model.signature("main").unwrap();
    let describe = |port: &packrt::Port| format!("{}: {}", port.name, port.type_name().unwrap());
    let ports: Vec<_> = signature.inputs.iter().chain(&signature.outputs).map(describe).collect();
    assert_eq!(
        ports,
        [
            "in_0: float32[3]",
            "b_x: int8[3]",
            "output0: bool[3]",
            "output1: float32[3]",
            "output2: int8[3]"
        ]
    );
    let bound =
        model.with_weights(&Weights::from_iter([("b.x", array("aot_names.0.in1.npy"))])).unwrap();
    let outputs = bound.run(&[("in_0", array("aot_names.0.in0.npy"))]).unwrap();
    assert_eq!(outputs["output2"].to_vec::<i8>().unwrap(), [2, 4, 6]);
}

#[test]
fn a_relay_program_uses_the_host_and_a_device() {
    let (module, device) = (load("vm_two_devices.so"), Device::opencl(0));
    assert_fails(Model::new(&module, Device::CPU), "ValueError", &["compiled for opencl"]);
    let model = Model::new(&module, device).unwrap();
    let x = Tensor::from_slice(&[1_f32, 2.0, 3.0], [3]).unwrap();
    for x in [x.clone(), x.copy_to(device).unwrap()] {
        let out: Tensor = model.call("main", (&x, &x)).unwrap();
        assert_eq!((out.device(), out.to_vec::<f32>().unwrap()), (device, vec![1.0, 4.0, 9.0]));
    }
}

#[test]
fn kernels_reach_the_matrix_products() {
    let helpers = load("helpers.so");
    for name in ["dense", "batched"] {
        let [a, b, expected] = ["a", "b", "out"].map(|label| array(&format!("{name}.{label}.npy")));
        let out = Tensor::zeros_of(expected.shape(), expected.dtype(), Device::CPU).unwrap();
        helpers.function(name).unwrap().run((&a, &b, &out)).unwrap();
        let wide = |tensor: &Tensor| {
            tensor.to_vec::<f64>().unwrap_or_else(|_| {
                tensor.to_vec::<f32>().unwrap().into_iter().map(f64::from).collect()
            })
        };
        assert!(
            wide(&out)
                .iter()
                .zip(wide(&expected))
                .all(|(ours, theirs)| (ours - theirs).abs() < 1e-4),
            "{name}"
        );
    }

    let matmul = registry::get("tvm.contrib.cblas.matmul").unwrap();
    let [a, out] = [(); 2].map(|()| Tensor::from_slice(&[1_f32, 2.0, 3.0, 4.0], [2, 2]).unwrap());
    matmul.run((a.permute([1, 0]).unwrap(), &a, &out, true, false, 2.0, 1.0)).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [15.0, 22.0, 33.0, 48.0]);
    assert_fails(matmul.run((&a, &a, &a, false, false)), "ValueError", &["shares no memory"]);
    assert_fails(
        matmul.run((a.reshape([1, 4]).unwrap(), &a, &out, false, false)),
        "ValueError",
        &["cannot multiply"],
    );
}

#[test]
fn kernels_reach_the_random_numbers() {
    let (helpers, floats) =
        (load("helpers.so"), Tensor::zeros::<f32>([4096], Device::CPU).unwrap());
    let integers = Tensor::zeros::<i32>([4096], Device::CPU).unwrap();
    helpers.function("randint").unwrap().run((&integers,)).unwrap();
    let seen: std::collections::BTreeSet<_> =
        integers.to_vec::<i32>().unwrap().into_iter().collect();
    assert!(seen.into_iter().eq(-3..4));

    // Each bound is over eight standard errors wide.
    for (name, mean, deviation) in [("uniform", 2.5, 12_f32.powf(-0.5)), ("normal", 5.0, 2.0)] {
        helpers.function(name).unwrap().run((&floats,)).unwrap();
        let values = floats.to_vec::<f32>().unwrap();
        let moment = |power| {
            values.iter().map(|value| ((value - mean) / deviation).powi(power)).sum::<f32>()
                / 4096.0
        };
        assert!(moment(1).abs() < 0.15 && (moment(2) - 1.0).abs() < 0.2, "{name}");
    }
    registry::get("tvm.contrib.random.random_fill").unwrap().run((&floats,)).unwrap();
    assert!(floats.to_vec::<f32>().unwrap().iter().all(|value| (1.0..10.0).contains(value)));
    assert_fails(
        registry::get("tvm.contrib.random.uniform").unwrap().run((0, 1, &integers)),
        "TypeError",
        &["floats"],
    );
}
