//! Fixtures that were compiled for aarch64.

use packrt::{Device, Model, Value, registry};

use crate::support::{assert_fails, cases, fixture, floats, load, try_load};

#[test]
fn kernels_give_tvms_results_and_errors() {
    registry::replace("demo.square", |number: i64| number * number);
    let module = load("modern/kernels_aarch64.so");
    cases(&fixture("modern/cases/kernels"), &Value::NONE)
        .iter()
        .for_each(|case| case.check_kernel(&module));
    assert_fails(
        module.function("add_f32").unwrap().run((floats(&[1.0]),)),
        "TypeError",
        &["add_f32"],
    );
}

#[test]
fn a_model_gives_tvms_results() {
    let model = Model::new(&load("modern/mlp_aarch64.so"), Device::CPU).unwrap();
    cases(&fixture("modern/cases/mlp"), &Value::NONE)
        .iter()
        .for_each(|case| case.check_model(&model, 1e-5));
}

#[test]
fn an_x86_library_is_refused() {
    assert_fails(try_load(fixture("modern/mlp.so")), "NotImplementedError", &["aarch64", "x86_64"]);
}
