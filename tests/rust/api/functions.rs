//! Closures as packed functions, and the registry.

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use packrt::{Error, ErrorKind, Function, Result, Tensor, TensorRef, Value, register, registry};

use crate::support::{assert_fails, floats};

#[test]
fn argument_errors_name_the_function_the_position_and_both_types() {
    register("demo.add3", |a: i64, b: i64, c: i64| a + b + c).unwrap();
    let add3 = registry::get("demo.add3").unwrap();
    assert_eq!(add3.call::<i64>((1, 2, 3)).unwrap(), 6);
    assert_fails(add3.run((1, 2)), "TypeError", &["demo.add3", "3 arguments", "got 2"]);
    assert_fails(add3.run((1, "two", 3)), "TypeError", &["demo.add3", "argument 1", "int", "str"]);
    assert_fails(add3.call::<String>((1, 2, 3)), "TypeError", &["result", "str", "int"]);
}

#[test]
fn closures_borrow_their_arguments() {
    let total = Function::new(
        |tensor: TensorRef<'_>, label: &str, scale: Option<f32>| -> Result<(String, f32)> {
            Ok((
                label.to_uppercase(),
                tensor.to_vec::<f32>()?.iter().sum::<f32>() * scale.unwrap_or(1.0),
            ))
        },
    );
    let tensor = floats(&[1.0, 2.0]);
    assert_eq!(
        total.call::<(String, f32)>((&tensor, "a long label", 2.0)).unwrap(),
        ("A LONG LABEL".into(), 6.0)
    );
    assert_eq!(total.call::<(String, f32)>((&tensor, "b", ())).unwrap(), ("B".into(), 3.0));
}

#[test]
fn packed_closures_take_anything() {
    let last = Function::packed(|args| Value::new(args.last().copied()));
    let (tensor, many) = (floats(&[1.0]), (0..40).collect::<Vec<i64>>());
    assert_eq!(last.call::<Tensor>((1, &tensor)).unwrap().as_ptr(), tensor.as_ptr());
    assert_eq!(last.call::<i64>(many.as_slice()).unwrap(), 39);
    assert_eq!(last.call_packed(&[]).unwrap().get::<Option<i64>>().unwrap(), None);
}

#[test]
fn errors_and_panics_reach_the_caller() {
    let failing = Function::new(|| -> Result<()> {
        Err(Error::new(ErrorKind::new("Custom"), "bad 7").with_source(std::fmt::Error))
    });
    assert!(
        assert_fails(failing.run(()), "Custom", &["bad 7"])
            .source()
            .unwrap()
            .is::<std::fmt::Error>()
    );
    let halve = Function::new(
        |number: i64| if number % 2 == 0 { number / 2 } else { panic!("{number} is odd") },
    );
    assert_fails(halve.run((3,)), "RuntimeError", &["3 is odd"]);
    assert_eq!(halve.call::<i64>((4,)).unwrap(), 2);
}

#[test]
fn a_closure_is_dropped_with_its_last_handle() {
    #[repr(align(256))]
    struct Aligned(Arc<()>);
    let witness = Arc::new(());
    let held = Aligned(witness.clone());
    let function =
        Function::new(move || (&raw const held).addr() % 256 + Arc::strong_count(&held.0));
    let value = Value::from(function.clone());
    drop(function);
    assert_eq!(value.get::<Function>().unwrap().call::<usize>(()).unwrap(), 2);
    drop(value);
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn a_taken_name_keeps_its_function_unless_replaced() {
    register("demo.f", || 1).unwrap();
    assert_fails(register("demo.f", || 2), "ValueError", &["demo.f", "already"]);
    let first = registry::get("demo.f").unwrap();
    registry::replace("demo.f", || 3);
    assert_eq!(
        (first.call::<i64>(()).unwrap(), registry::get("demo.f").unwrap().call::<i64>(()).unwrap()),
        (1, 3)
    );
    assert!(registry::names().contains(&"demo.f".to_owned()));
    assert!(registry::remove("demo.f") && !registry::remove("demo.f"));
    assert_fails(registry::get("demo.f"), "KeyError", &["demo.f"]);
}

#[test]
fn safe_code_cannot_reach_globals_that_load_code() {
    for name in [
        "runtime.ModuleLoadFromFile",
        "ffi.ModuleLoadFromFile",
        "runtime.RPCTimeEvaluator",
        "vm.builtin.alloc_storage",
    ] {
        assert_fails(registry::get(name), "KeyError", &[name, "native callers"]);
    }
    let by_name = registry::get("vm.builtin.invoke_debug_func").unwrap();
    assert_fails(
        by_name.run(((), "ffi.ModuleLoadFromFile", "x.so")),
        "KeyError",
        &["native callers"],
    );
}

#[test]
fn calls_and_destructors_may_re_enter_the_registry() {
    struct RegistersOnDrop;
    impl Drop for RegistersOnDrop {
        fn drop(&mut self) {
            registry::replace("reentry.dropped", || true);
        }
    }
    let guard = RegistersOnDrop;
    register("reentry.once", move || registry::remove("reentry.once") && size_of_val(&guard) == 0)
        .unwrap();
    assert!(registry::get("reentry.once").unwrap().call::<bool>(()).unwrap());
    assert!(registry::get("reentry.dropped").is_ok());
    let guard = RegistersOnDrop;
    assert!(register("reentry.dropped", move || size_of_val(&guard)).is_err());
}

#[test]
fn changes_race_with_calls() {
    let winners = AtomicUsize::new(0);
    thread::scope(|scope| {
        for thread in 0..4i64 {
            let winners = &winners;
            scope.spawn(move || {
                winners.fetch_add(register("race.first", || 0).is_ok().into(), Ordering::Relaxed);
                for round in 0..2000 {
                    let text = format!("thread {thread}");
                    registry::replace("race.f", move || text.clone());
                    if let Ok(function) = registry::get("race.f") {
                        assert!(function.call::<String>(()).unwrap().starts_with("thread "));
                    }
                    let _ = round % 3 == 0 && registry::remove("race.f");
                }
            });
        }
    });
    assert_eq!(winners.into_inner(), 1);
}

#[test]
fn a_default_gives_way_to_any_registration() {
    let answer = |name| packrt::registry::get(name).unwrap().call::<i64>(()).unwrap();
    packrt::registry::register_default("test.default", || 1);
    packrt::registry::register_default("test.default", || 2);
    assert_eq!(answer("test.default"), 1);
    packrt::register("test.default", || 3).unwrap();
    packrt::registry::register_default("test.default", || 4);
    assert_eq!(answer("test.default"), 3);
    assert!(packrt::register("test.default", || 5).is_err());
}

#[test]
fn a_signed_shape_may_hold_negative_numbers() {
    let shape = packrt::Value::signed_shape(&[-1, 2]);
    assert_eq!(shape.as_ref().signed_shape().unwrap(), [-1, 2]);
    assert!(shape.get::<packrt::Shape>().is_err());
    assert_eq!(packrt::Value::new((3, -4)).unwrap().as_ref().signed_shape().unwrap(), [3, -4]);
}
