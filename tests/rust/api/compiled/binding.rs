//! Which parameters of a Relax program take which weights.

use packrt::{Device, Model, Tensor, Value, Weights};

use crate::support::{assert_fails, cases, fixture, floats, load};

const NAMES: [&str; 4] = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"];
/// `(x * 2 + 3) * 5 + 7` for an `x` of 1. No other order of the weights gives it.
const RIGHT: f32 = 32.0;

fn weights(names: [&str; 4]) -> Weights {
    names.into_iter().zip([2.0, 3.0, 5.0, 7.0].map(|value| floats(&[value; 2]))).collect()
}

fn model(name: &str) -> Model {
    Model::new(&load(&format!("modern/{name}.so")), Device::CPU).unwrap()
}

fn result(model: &Model) -> f32 {
    model.call::<Tensor>("main", (floats(&[1.0; 2]),)).unwrap().to_vec().unwrap()[0]
}

#[test]
fn the_order_comes_from_parameter_names_metadata_or_numbers() {
    let numbered = ["p_0", "p_1", "p_2", "p_10"];
    for (library, names) in [
        ("weights_by_name", NAMES),
        ("weights_by_name", numbered),
        ("weights_listed", NAMES),
        ("weights_listed", numbered),
        ("weights_as_tuple", numbered),
    ] {
        let bound = model(library).with_weights(&weights(names)).unwrap();
        assert_eq!((result(&bound), bound.warnings()), (RIGHT, &[][..]), "{library} {names:?}");
        assert_eq!(bound.signature("main").unwrap().inputs.len(), 1);
    }
    let from_tvm = Weights::load(fixture("modern/mlp_params.params")).unwrap();
    let mut case = cases(&fixture("modern/cases/mlp_params"), &Value::NONE).remove(0);
    case.inputs.pop();
    case.check_model(&model("mlp_params").with_weights(&from_tvm).unwrap(), 1e-6);
}

#[test]
fn an_unknown_order_is_an_error_that_says_how_to_give_it() {
    let (model, weights) = (model("weights_as_tuple"), weights(NAMES));
    assert_fails(model.with_weights(&weights), "ValueError", &["in_order", "params:NAME"]);
    assert_fails(weights.expect_order(), "ValueError", &["in_order"]);
    assert_eq!(result(&model.with_weights(&weights.in_order(NAMES).unwrap()).unwrap()), RIGHT);
    assert_fails(weights.in_order(["fc9"]), "KeyError", &["`fc9`", "fc1.bias"]);
}

#[test]
fn a_tensor_that_the_caller_still_has_is_copied() {
    let weights = weights(NAMES);
    let own = weights.get(NAMES[0]).unwrap().clone();
    let bound = model("weights_by_name").with_weights(&weights).unwrap();
    own.write::<f32>().unwrap().fill(0.0);
    assert_eq!(result(&bound), RIGHT);
}

#[test]
fn a_tensor_that_a_model_shares_cannot_be_edited_in_any_way() {
    let file = tempfile::Builder::new().suffix(".params").tempfile().unwrap().into_temp_path();
    weights(NAMES).save(&file).unwrap();
    let (add, zeros) = (load("modern/kernels.so").function("add_f32").unwrap(), floats(&[0.0; 2]));
    for weights in [weights(NAMES), Weights::load(&file).unwrap()] {
        let bound = model("weights_by_name").with_weights(&weights).unwrap();
        let shared = weights.get(NAMES[0]).unwrap();
        for view in [shared, &shared.reshape([1, 2]).unwrap().reshape([2]).unwrap()] {
            assert_fails(view.write::<f32>(), "BufferError", &["read-only"]);
            assert_fails(view.copy_from(&zeros), "ValueError", &["read-only", "change a copy"]);
            assert_fails(add.run((&zeros, &zeros, view)), "ValueError", &["read-only"]);
            assert_eq!(*view.read::<f32>().unwrap(), [2.0; 2]);
        }
        assert_eq!(result(&bound), RIGHT);
    }
}

#[test]
fn a_weight_that_was_lent_out_before_binding_is_copied() {
    let weights = Weights::load(fixture("modern/mlp_params.params")).unwrap();
    let (_, lent) = weights.iter().next().unwrap();
    let exported = lent.to_dlpack().unwrap();
    model("mlp_params").with_weights(&weights).unwrap();
    assert_eq!(weights.iter().filter(|(_, tensor)| !tensor.is_frozen()).count(), 1);
    let exported = exported.cast::<packrt::dlpack_rs::ffi::DLManagedTensorVersioned>();
    // SAFETY: the export is ours.
    assert!(!unsafe { Tensor::from_managed(exported) }.unwrap().is_read_only());
}

#[test]
fn missing_surplus_and_ambiguous_weights_are_named() {
    let mut surplus = weights(NAMES);
    surplus.insert("head.weight", floats(&[]));
    for library in ["weights_by_name", "weights_listed"] {
        let bound = model(library).with_weights(&surplus).unwrap();
        assert_eq!(
            (result(&bound), bound.unused_weights()),
            (RIGHT, &["head.weight".to_owned()][..])
        );
    }
    assert_fails(
        model("weights_as_tuple")
            .with_weights(&surplus.in_order(surplus.iter().map(|(name, _)| name)).unwrap()),
        "ValueError",
        &["4 weights, got 5"],
    );
    let misnamed = weights(["fc1.weight", "fc1.bias", "fc2.weight", "fc3.bias"]);
    assert_fails(model("weights_listed").with_weights(&misnamed), "KeyError", &["`fc2.bias`"]);
    let partly = model("weights_by_name").with_weights(&misnamed).unwrap();
    assert_eq!(partly.signature("main").unwrap().inputs[1].name, "fc2_bias");
    surplus.insert("FC1/weight", floats(&[]));
    assert_fails(model("weights_by_name").with_weights(&surplus), "ValueError", &["FC1/weight"]);
}
