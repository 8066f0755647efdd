//! Every call that the exporters recorded gives TVM's result.

use packrt::{Device, Model, Value, Weights, registry};

use crate::support::{cases, fixture, load};

fn check_kernels(library: &str, folder: &str) {
    registry::replace("demo.square", |number: i64| number * number);
    let module = load(library);
    cases(&fixture(&format!("modern/cases/{folder}")), &Value::NONE)
        .iter()
        .for_each(|case| case.check_kernel(&module));
}

fn check_model(library: &str, folder: &str, weights: &Value) {
    let model = Model::new(&load(library), Device::CPU).unwrap();
    cases(&fixture(&format!("modern/cases/{folder}")), weights)
        .iter()
        .for_each(|case| case.check_model(&model, 1e-6));
}

#[test]
fn kernels() {
    check_kernels("modern/kernels.so", "kernels");
    check_kernels("modern/kernels_no_barrier.so", "kernels_no_barrier");
}

#[test]
fn hand_written_kernels() {
    check_kernels("modern/c_kernel.so", "c_kernel");
    // On Windows, tvm-ffi's C++ headers need MSVC.
    #[cfg(unix)]
    check_kernels("modern/cpp_kernel.so", "cpp_kernel");
}

#[test]
fn bytecode() {
    check_model("modern/mlp.so", "mlp", &Value::NONE);
    check_model("modern/control.so", "control", &Value::NONE);
}

#[test]
fn compiled_mode() {
    check_model("modern/mlp_compiled.so", "mlp_compiled", &Value::NONE);
    check_model("modern/control_compiled.so", "control_compiled", &Value::NONE);
}

#[test]
fn operators_that_call_the_runtime() {
    check_model("modern/operators.so", "operators", &Value::NONE);
}

#[test]
fn empty_tensors_whichever_axis_is_zero() {
    check_model("modern/in_place.so", "in_place", &Value::NONE);
}

#[test]
fn weights_as_an_argument() {
    let weights = Weights::load(fixture("modern/mlp_params.params")).unwrap();
    check_model("modern/mlp_params.so", "mlp_params", &crate::support::tuple_of(&weights));
}

#[test]
fn earlier_compilers() {
    for version in ["tvm-0.25", "tvm-0.26"] {
        check_kernels(&format!("{version}/kernels.so"), "kernels");
        check_model(&format!("{version}/mlp.so"), "mlp", &Value::NONE);
        check_model(&format!("{version}/control.so"), "control", &Value::NONE);
    }
}
