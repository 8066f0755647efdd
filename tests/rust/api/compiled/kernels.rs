//! What a call into a tvm-ffi library does with its arguments, callbacks and errors.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::{Arc, Mutex};

use packrt::{
    DataType, Device, Error, ErrorKind, Function, LoadOptions, Module, Result, Tensor, TensorRef,
    parallel, registry,
};

use crate::support::{assert_fails, fixture, floats, isolated, load, unaligned};

fn kernel(name: &str) -> Function {
    load("modern/kernels.so").function(name).unwrap()
}

#[test]
fn a_kernels_argument_errors_come_back() {
    let (add, three) = (kernel("add_f32"), floats(&[0.0; 3]));
    assert_fails(add.run((&three,)), "TypeError", &["add_f32"]);
    assert_fails(add.run((&three, &three, floats(&[0.0]))), "ValueError", &["add_f32"]);
    assert_fails(
        add.run((&three, &three, Tensor::zeros::<i8>([3], Device::CPU).unwrap())),
        "TypeError",
        &["float32"],
    );
    assert_fails(
        add.run((&three, &three, floats(&[0.0; 6]).as_strided([3], [2], 0).unwrap())),
        "ValueError",
        &["strides"],
    );
    for library in [
        "modern/c_kernel.so",
        #[cfg(unix)]
        "modern/cpp_kernel.so",
    ] {
        assert_fails(
            load(library).function("triple").unwrap().run((&three, floats(&[0.0]))),
            "ValueError",
            &["one length"],
        );
    }
}

#[test]
fn objects_that_are_not_tensors_are_never_read_as_tensors() {
    let (add, three) = (kernel("add_f32"), floats(&[0.0; 3]));
    assert_fails(
        add.run((&three, &three, "a string too long to be stored inline")),
        "TypeError",
        &["str"],
    );
    assert_fails(add.run((&three, &three, (1, 2))), "TypeError", &["a tuple of 2"]);
    assert_fails(add.run((&three, &three, &add)), "TypeError", &["Function"]);
}

#[test]
fn a_borrowed_tensor_cannot_be_passed() {
    let (add, tensor) = (kernel("add_f32"), floats(&[1.0]));
    let reader = tensor.read::<f32>().unwrap();
    assert_fails(add.run((&tensor, &tensor, &tensor)), "BufferError", &["argument 0", "slice"]);
    drop(reader);
    add.run((&tensor, &tensor, &tensor)).unwrap();
    assert_eq!(*tensor.read::<f32>().unwrap(), [2.0]);
}

#[test]
fn offsets_are_folded_and_misaligned_tensors_are_staged() {
    isolated(|| {
        let staged = || Device::CPU.memory_stats().unwrap().staged;
        let (add, numbers) = (kernel("add_f32"), (0..48).map(|n| n as f32).collect::<Vec<_>>());
        let whole = floats(&numbers);
        let third = |start: usize| whole.slice(0, start..start + 16).unwrap();
        add.run((third(0), third(16), third(32))).unwrap();
        assert_eq!((whole.to_vec::<f32>().unwrap()[47], staged()), (15.0 + 31.0, 0));

        let (input, output) = (unaligned(&floats(&numbers)), unaligned(&floats(&[0.0; 48])));
        add.run((&input, &input, &output)).unwrap();
        assert_eq!((output.to_vec::<f32>().unwrap()[47], staged()), (94.0, 2 * 48 * 4));
        add.run((&input, &output, &input)).unwrap();
        assert_eq!(input.to_vec::<f32>().unwrap()[47], 141.0);

        let mut options = LoadOptions::default();
        options.forbid_staging = true;
        // SAFETY: the library was compiled from this project's own sources.
        let strict = unsafe { Module::load_with(fixture("modern/kernels.so"), &options) }.unwrap();
        assert_fails(
            strict.function("add_f32").unwrap().run((&whole, &input, &whole)),
            "ValueError",
            &["argument 1", "staging"],
        );
    });
}

#[test]
fn unused_strides_do_not_upset_a_kernel() {
    let mut options = packrt::LoadOptions::default();
    options.forbid_staging = true;
    // SAFETY: the library was compiled from this project's own sources.
    let library = unsafe {
        packrt::Module::load_with(crate::support::fixture("modern/kernels.so"), &options)
    };
    let matmul = library.unwrap().function("matmul").unwrap();
    let weights = floats(&[1.0; 64 * 32]).reshape([64, 32]).unwrap();
    for (rows, strides) in [(1, [1, 1]), (1, [999, 1]), (0, [0, 0])] {
        let output = Tensor::zeros::<f32>([rows, 32], Device::CPU).unwrap();
        matmul
            .run((
                floats(&[1.0; 64]).as_strided([rows, 64], strides, 0).unwrap(),
                &weights,
                &output,
            ))
            .unwrap();
        assert_eq!(output.to_vec::<f32>().unwrap(), vec![64.0; rows * 32]);
    }
}

#[test]
fn callbacks_get_lent_tensors_and_their_errors_keep_their_identity() {
    let input = floats(&[1.0, 2.0, 3.0, 4.0]);
    assert_fails(kernel("call_back").run((&input,)), "KeyError", &["demo.observe"]);

    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    registry::replace(
        "demo.observe",
        move |tensor: TensorRef<'_>, a: i64, b: f64, text: &str| -> Result<()> {
            log.lock().unwrap().push(format!("{tensor} {a} {b} {text}"));
            tensor.copy_from_slice(&[0.0f32; 4])
        },
    );
    kernel("call_back").run((&input,)).unwrap();
    assert_eq!(*seen.lock().unwrap(), ["[1.0, 2.0, 3.0, 4.0] 7 2.5 from a kernel"]);
    assert_eq!(input.to_vec::<f32>().unwrap(), [0.0; 4]);

    registry::replace("demo.observe", |_: Tensor, _: i64, _: f64, _: &str| ());
    assert_fails(kernel("call_back").run((&input,)), "TypeError", &["demo.observe", "TensorRef"]);
    let failure = Error::new(ErrorKind::VALUE, "bad 7").with_source(std::fmt::Error);
    registry::replace("demo.observe", Function::packed(move |_| Err(failure.clone())));
    assert!(
        assert_fails(kernel("call_back").run((&input,)), "ValueError", &["bad 7"])
            .source()
            .unwrap()
            .is::<std::fmt::Error>()
    );
    registry::replace("demo.observe", Function::packed(|_| panic!("in a callback")));
    assert_fails(kernel("call_back").run((&input,)), "RuntimeError", &["in a callback"]);
    registry::replace("demo.observe", Function::packed(|_| Ok(packrt::Value::NONE)));
    kernel("call_back").run((&input,)).unwrap();
}

#[test]
fn a_failing_task_is_never_lost() {
    isolated(|| {
        let bad = floats(&[7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0, 0.0]);
        for library in ["modern/kernels.so", "modern/kernels_no_barrier.so"] {
            let check = load(library).function("check_positive").unwrap();
            for threads in [1, 2, 4] {
                parallel::set_thread_count(threads).unwrap();
                (0..500).for_each(|_| {
                    _ = assert_fails(check.run((&bad,)), "RuntimeError", &["not positive"])
                });
                check.run((floats(&[1.0; 8]),)).unwrap();
            }
        }
    });
}

#[test]
fn barrier_kernels_work_from_many_threads() {
    isolated(|| {
        parallel::set_thread_count(4).unwrap();
        let two_phase = kernel("two_phase");
        let work = || {
            let [a, b, c] = [(); 3].map(|()| floats(&[0.0; 64]));
            for round in 0..500 {
                a.write::<f32>().unwrap().fill(round as f32);
                two_phase.run((&a, &b, &c)).unwrap();
                assert_eq!(*c.read::<f32>().unwrap(), [round as f32 * 2.0 + 1.0; 64]);
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(work)));
    });
}

#[test]
#[cfg(unix)]
fn cpp_objects_cross_in_both_directions() {
    let module = load("modern/cpp_objects.so");
    let function = |name| module.function(name).unwrap();
    assert_eq!(function("greet").call::<String>(("runtime",)).unwrap(), "hello, runtime");
    assert_eq!(
        function("reverse_ints").call::<Vec<i64>>((vec![1, 2, 3, 4, 5],)).unwrap(),
        [5, 4, 3, 2, 1]
    );
    assert_eq!(
        function("describe").call::<BTreeMap<String, i64>>((floats(&[]),)).unwrap(),
        [("ndim".into(), 1)].into()
    );
    let adder: Function = function("make_adder").call((5,)).unwrap();
    assert_eq!(function("call_twice").call::<i64>((&adder, 1)).unwrap(), 11);
    assert_eq!(function("call_twice").call::<i64>((Function::new(|x: i64| x * x), 3)).unwrap(), 81);
    assert_fails(adder.run(("five",)), "TypeError", &["int"]);
    assert_eq!(registry::get("demo.negate").unwrap().call::<i64>((4,)).unwrap(), -4);
    let iota: Tensor = function("iota").call((3,)).unwrap();
    assert_eq!((iota.dtype(), &*iota.read::<i64>().unwrap()), (DataType::I64, &[0, 1, 2][..]));
}
