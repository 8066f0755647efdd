//! A library from `packrt-compile`, which says what it takes and gives.

use packrt::{Device, ErrorKind, Model, Module, Result, Tensor, Value};

use crate::support::{fixture, floats, load};

fn model() -> Model {
    Model::new(&load("modern/described.so"), Device::CPU).unwrap()
}

fn ids(ids: &[i64]) -> Tensor {
    Tensor::from_slice(ids, [1, ids.len()]).unwrap()
}

/// The library with one part of its description changed.
fn patched(old: &str, new: &str) -> Result<Module> {
    let mut bytes = std::fs::read(fixture("modern/described.so")).unwrap();
    let at = bytes.windows(old.len()).position(|part| part == old.as_bytes()).unwrap();
    bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    // SAFETY: the code is the fixture's own.
    unsafe { Module::from_bytes(&bytes) }
}

#[test]
fn the_signature_has_names_types_and_axes() {
    let model = model();
    let signature = model.signature("main").unwrap();
    let ports = signature.inputs.iter().chain(&signature.outputs);
    let shown: Vec<_> =
        ports.map(|port| format!("{} {}", port.name, port.type_name().unwrap())).collect();
    assert_eq!(
        shown,
        [
            "input.1 int64[batch, length=1:8]",
            "weights float32[batch]",
            "rows float32[batch, length=1:8, 2]",
            "total float32[]"
        ]
    );
}

#[test]
fn inputs_go_and_outputs_come_by_name() {
    let outputs = model().run(&[("weights", floats(&[2.0])), ("input.1", ids(&[4, 1]))]).unwrap();
    assert_eq!(outputs["rows"].to_vec::<f32>().unwrap(), [8.0, 80.0, 2.0, 20.0]);
    assert_eq!(outputs["total"].to_vec::<f32>().unwrap(), [110.0]);
}

#[test]
fn c_clients_have_the_names_too() -> Result<()> {
    let vm: Module = load("modern/described.so").function("vm_load_executable")?.call(())?;
    vm.function("vm_initialization")?.run((1, 0, 2))?;
    let set = vm.function("set_named_inputs")?;
    assert_eq!(set.run(("main", "weights", floats(&[2.0]))).unwrap_err().kind(), ErrorKind::INPUT);
    set.run(("main", "weights", floats(&[2.0]), "input.1", ids(&[3])))?;
    vm.function("invoke_stateful")?.run(("main",))?;
    let total: Tensor = vm.function("get_named_output")?.call(("main", "total"))?;
    assert_eq!(total.to_vec::<f32>()?, [66.0]);
    Ok(())
}

#[test]
fn a_bad_request_has_its_own_kind_and_names_the_input() {
    let (model, one) = (model(), Value::from(floats(&[1.0])));
    for (first, second, words) in [
        (
            ids(&[5]),
            &one,
            "input `input.1`: expected indices from 0 to 4 in Gather `picked`, got 5",
        ),
        (ids(&[0, -1]), &one, "got -1"),
        (ids(&[i64::MIN]), &one, "got -9223372036854775808"),
        (ids(&[0; 9]), &one, "input `input.1`: expected int64[batch, length=1:8], got int64[1, 9]"),
        (floats(&[0.0]), &one, "got float32[1]"),
        (
            ids(&[0]),
            &floats(&[1.0; 2]).into(),
            "input `weights`: expected `batch` to be 1, as in `input.1`, got 2",
        ),
        (ids(&[0]), &Value::NONE, "input `weights`: expected float32[batch]"),
    ] {
        let error = model.call::<Value>("main", (first, second)).unwrap_err();
        assert!(error.kind() == ErrorKind::INPUT && error.message().contains(words), "{error}");
    }
    assert_eq!(model.run(&[("ids", ids(&[0]))]).unwrap_err().kind(), ErrorKind::INPUT);
    assert_eq!(model.call::<Value>("main", ()).unwrap_err().kind(), ErrorKind::INPUT);
}

#[test]
fn a_lone_tensor_is_a_list_of_one() {
    assert_eq!(Value::from(floats(&[1.0])).get::<Vec<Tensor>>().unwrap().len(), 1);
}

#[test]
fn a_newer_description_is_refused() {
    let error = patched(r#""version": 1"#, r#""version": 7"#).unwrap_err();
    assert!(error.message().contains("expected version 1, got 7"), "{error}");
}
