//! Relax models, beyond their recorded cases.

use packrt::{Device, Function, Model, Shape, Tensor, Value, Weights};

use crate::support::{
    assert_close, assert_fails, cases, fixture, floats, isolated, isolated_with, load, unaligned,
};

fn model(name: &str) -> Model {
    Model::new(&load(&format!("modern/{name}.so")), Device::CPU).unwrap()
}

#[test]
fn wrong_arguments_name_the_parameter() {
    for model in [model("mlp"), model("mlp_compiled")] {
        let call = |input: Value| model.call::<Value>("main", (input,));
        assert_fails(
            model.call::<Value>("main", ()),
            "TypeError",
            &["main", "1 argument (x)", "got 0"],
        );
        assert_fails(call(Value::new(3).unwrap()), "TypeError", &["param=x", "tensor", "int"]);
        assert_fails(call(floats(&[0.0]).into()), "ValueError", &["param=x", "2 axes", "got 1"]);
        assert_fails(
            call(Tensor::zeros::<i8>([1, 16], Device::CPU).unwrap().into()),
            "ValueError",
            &["float32", "int8"],
        );
        assert_fails(
            call(Tensor::zeros::<f32>([1, 15], Device::CPU).unwrap().into()),
            "RuntimeError",
            &["16", "[1, 15]"],
        );
        assert_fails(model.call::<Value>("forward", ()), "KeyError", &["forward", "main"]);
    }
    assert_fails(load("modern/mlp.so").function("main"), "KeyError", &["Model"]);
    assert_fails(Model::new(&load("modern/kernels.so"), Device::CPU), "ValueError", &["library"]);
}

#[test]
fn inputs_may_be_strided_misaligned_or_named() {
    let case = cases(&fixture("modern/cases/mlp"), &Value::NONE).pop().unwrap();
    let input: Tensor = case.inputs[0].get().unwrap();
    let column_major =
        input.permute([1, 0]).unwrap().copy_to(Device::CPU).unwrap().permute([1, 0]).unwrap();
    for model in [model("mlp"), model("mlp_compiled")] {
        for input in [&column_major, &unaligned(&input)] {
            let (scores, _): (Tensor, Tensor) = model.call_named("main", &[("x", input)]).unwrap();
            assert_close(&scores, &case.outputs[0], 1e-6, "scores");
        }
        assert_fails(
            model.call_named::<Value>("main", &[("y", &input)]),
            "InputError",
            &["\"x\"", "\"y\""],
        );
    }
}

#[test]
fn a_model_that_needs_absent_functions_is_refused_with_all_their_names() {
    let (module, names) = (
        load("modern/needs_kv_cache.so"),
        ["vm.builtin.attention_kv_cache_create", "vm.builtin.attention_kv_cache_view"],
    );
    assert_fails(Model::new(&module, Device::CPU), "NotImplementedError", &names);
    assert!(module.required_globals().contains(&names[0].to_owned()));
    assert!(
        load("modern/mlp_compiled.so")
            .required_globals()
            .contains(&"vm.builtin.match_shape".to_owned())
    );
}

#[test]
fn recursion_goes_deep_and_then_stops_with_an_error() {
    let number = |number: i64| Tensor::from_slice(&[number], []).unwrap();
    // AddressSanitizer moves locals off the stack, so that the fixed limit of 64 applies.
    let native = if cfg!(sanitized) { 60 } else { 100 };
    for (model, deep) in [(model("control"), 20_000), (model("control_compiled"), native)] {
        let factorial = |of| {
            model
                .call::<Tensor>("factorial", (number(of),))
                .and_then(|result| result.to_vec::<i64>())
        };
        assert_eq!(factorial(deep).unwrap(), [(1..=deep).fold(1, i64::wrapping_mul)]);
        assert_fails(factorial(i64::MAX), "RecursionError", &["factorial"]);
        assert_eq!(factorial(5).unwrap(), [120]);
    }
}

#[test]
fn a_closure_outlives_its_model_and_a_constant_result_is_a_copy() {
    for name in ["control", "control_compiled"] {
        let model = model(name);
        let one = || {
            model.call::<Tensor>("factorial", (Tensor::from_slice(&[1i64], []).unwrap(),)).unwrap()
        };
        one().write::<i64>().unwrap()[0] = 99;
        assert_eq!(one().to_vec::<i64>().unwrap(), [1]);
        assert_eq!(
            model.call::<Tensor>("ones", (Shape::new([2, 1]),)).unwrap().to_vec::<i32>().unwrap(),
            [1, 1]
        );
        let subtract: Function =
            model.call("make_subtractor", (floats(&[1.0, 2.0, 3.0]),)).unwrap();
        drop(model);
        let difference: Tensor = subtract.call((unaligned(&floats(&[5.0; 3])),)).unwrap();
        assert_eq!(difference.to_vec::<f32>().unwrap(), [4.0, 3.0, 2.0]);
    }
}

#[test]
fn assertions_and_prints() {
    let printed = isolated_with(&[], || {
        let (model, x) = (model("operators"), floats(&[1.0, 2.0, 3.0]));
        assert_fails(
            model.call::<Value>("assert_plain", (false, &x)),
            "AssertionError",
            &["Assertion Failed"],
        );
        assert_fails(
            model
                .call::<Value>("assert_formatted", (Tensor::from_slice(&[false], []).unwrap(), &x)),
            "AssertionError",
            &["the condition is false"],
        );
        model.call::<Value>("print_values", (&x,)).unwrap();
    });
    assert!(printed.is_none_or(|text| {
        text.contains("x = [1.0, 2.0, 3.0], shape = [3]\n7 ([1.0, 2.0, 3.0], text)\n")
    }));
}

#[test]
fn threads_share_one_model_and_one_copy_of_its_weights() {
    isolated(|| {
        let in_use = || Device::CPU.memory_stats().unwrap().in_use;
        let (model, weights) = (
            model("mlp_params"),
            crate::support::tuple_of(&Weights::load(fixture("modern/mlp_params.params")).unwrap()),
        );
        let case = cases(&fixture("modern/cases/mlp_params"), &weights).remove(0);
        let before = in_use();
        std::thread::scope(|scope| {
            (0..4).for_each(|_| {
                _ = scope.spawn(|| (0..300).for_each(|_| case.check_model(&model, 1e-6)))
            })
        });
        assert_eq!((in_use(), Device::CPU.memory_stats().unwrap().staged), (before, 0));
    });
}

#[test]
fn tvms_stateful_interface_runs_a_model() {
    let vm: packrt::Module =
        load("modern/control.so").function("vm_load_executable").unwrap().call(()).unwrap();
    let method = |name| vm.function(name).unwrap();
    let grid = floats(&[1.0, 2.0]).reshape([1, 2]).unwrap();
    assert_fails(
        method("set_input").run(("flat_and_shape", &grid)),
        "RuntimeError",
        &["vm_initialization"],
    );
    method("vm_initialization").run((1, 0, 2)).unwrap();
    method("set_input").run(("flat_and_shape", &grid)).unwrap();
    method("invoke_stateful").run(("flat_and_shape",)).unwrap();
    assert_eq!(method("get_output_arity").call::<i64>(("flat_and_shape",)).unwrap(), 3);
    assert_eq!(*method("get_output").call::<Shape>(("flat_and_shape", 1)).unwrap(), [3, 1]);
    assert_eq!(method("get_function_param_name").call::<String>(("choose", 0)).unwrap(), "flag");
    assert_eq!(method("flat_and_shape").call::<(Tensor, Shape, i64)>((&grid,)).unwrap().2, 1);
}
