//! No function overwrites a read-only tensor.

use std::collections::BTreeMap;

use packrt::{Device, Function, LoadOptions, Model, Module, Tensor, Value, registry};

use crate::support::{assert_fails, compile_c, fixture, floats, isolated, load, try_load};

/// A copy in a page that cannot be written, so that a write ends the process.
fn protected(tensor: &Tensor) -> Tensor {
    let (bytes, flags) = (tensor.to_bytes().unwrap(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let (shape, dtype) = (tensor.shape(), tensor.dtype());
    // SAFETY: the mapping is new, as long as the elements, and never unmapped.
    unsafe {
        let page = libc::mmap(std::ptr::null_mut(), bytes.len(), libc::PROT_WRITE, flags, -1, 0);
        page.copy_from(bytes.as_ptr().cast(), bytes.len());
        assert_eq!(libc::mprotect(page, bytes.len(), libc::PROT_READ), 0);
        Tensor::from_raw_parts_read_only(page, 0, shape, None, dtype, Device::CPU, ()).unwrap()
    }
}

#[track_caller]
fn assert_refused(outcome: packrt::Result<()>) {
    assert_fails(outcome, "ValueError", &["wrote to a read-only tensor"]);
}

fn staged() -> u64 {
    Device::CPU.memory_stats().unwrap().staged
}

#[test]
fn a_kernel_reads_one_and_cannot_write_to_it() {
    for (library, name) in [("modern/kernels.so", "add_f32"), ("classic/kernels.so", "vector_add")]
    {
        let add = load(library).function(name).unwrap();
        let (fixed, sum) = (protected(&floats(&[1.0; 4])), floats(&[0.0; 4]));
        add.run((&fixed, &fixed, &sum)).unwrap();
        assert_eq!(sum.to_vec::<f32>().unwrap(), [2.0; 4]);
        assert_refused(add.run((&sum, &sum, &fixed)));
        assert_refused(add.run((&fixed, &fixed, &fixed)));
    }
}

#[test]
fn nor_can_hand_written_code_wherever_it_finds_one() {
    const SOURCE: &str = r#"
        typedef struct { int type, unused; char* pointer; } Any;
        int TVMFFIFunctionCreate(void*, void*, void*, void*);
        int __tvm_ffi_fill(void* self, Any* args, int count, Any* result) {
          Any* first = args->type == 70 ? args : *(Any**)(args->pointer + 24);
          first += first->type != 70; /* A map's key comes before its value. */
          **(float**)(first->pointer + 24) = 7;
          return 0;
        }
        int __tvm_ffi_as_callback(void* self, Any* args, int count, Any* result) {
          result->type = 68;
          return TVMFFIFunctionCreate(0, __tvm_ffi_fill, 0, &result->pointer);
        }"#;
    let folder = tempfile::tempdir().unwrap();
    compile_c(SOURCE, &folder.path().join("fill.so"), &[]);
    let library = try_load(folder.path().join("fill.so")).unwrap();
    let callback: Function = library.function("as_callback").unwrap().call(()).unwrap();
    let wrappings: [fn(&Tensor) -> Value; 3] = [
        |tensor| tensor.clone().into(),
        |tensor| Value::new((tensor,)).unwrap(),
        |tensor| Value::new(BTreeMap::from([(1, tensor.clone())])).unwrap(),
    ];
    for fill in [library.function("fill").unwrap(), callback] {
        let fixed = protected(&floats(&[1.0]));
        for wrap in wrappings {
            let writable = floats(&[1.0]);
            fill.run((wrap(&writable),)).unwrap();
            assert_eq!(writable.to_vec::<f32>().unwrap(), [7.0]);
            assert_refused(fill.run((wrap(&fixed),)));
        }
        let list = Value::new((&fixed,)).unwrap().to_mutable().unwrap();
        assert_fails(fill.run((list,)), "ValueError", &["read-only tensor in a List"]);
    }
}

#[test]
fn nor_can_a_model() {
    let fixed = protected(&floats(&[1.0; 4]));
    let in_place = Model::new(&load("modern/in_place.so"), Device::CPU).unwrap();
    assert_refused(in_place.call("main", (&fixed,)));

    let (factory, fixed) = (load("classic/pair_factory.so"), protected(&floats(&[9.0; 2])));
    let graph = Model::new(&factory, Device::CPU).unwrap();
    let outcome = graph.call::<()>("main", (&fixed, floats(&[0.0; 2]), &fixed));
    assert_fails(outcome, "ValueError", &["read-only"]);
    let executor: Module = factory.function("default").unwrap().call((Device::CPU,)).unwrap();
    let lent = executor.function("set_output_zero_copy").unwrap().run((1, &fixed));
    assert_refused(lent.and_then(|()| executor.function("run")?.run(())));
}

#[test]
fn a_library_that_describes_its_inputs_needs_no_copy() {
    isolated(|| {
        let model = Model::new(&load("modern/described.so"), Device::CPU).unwrap();
        let ids = protected(&Tensor::from_slice(&[4i64, 1], [1, 2]).unwrap());
        let outputs = model.run(&[("input.1", ids), ("weights", protected(&floats(&[2.0])))]);
        assert_eq!(outputs.unwrap()["total"].to_vec::<f32>().unwrap(), [110.0]);
        for library in ["classic/pair_factory.so", "classic/aot.so"] {
            let model = Model::new(&load(library), Device::CPU).unwrap();
            let outputs: Vec<Tensor> =
                model.call("main", (protected(&floats(&[1.0; 2])),)).unwrap();
            assert_eq!(outputs.last().unwrap().to_vec::<f32>().unwrap(), [2.0; 2]);
        }
        assert_eq!(staged(), 0);
    });
}

#[test]
fn a_caller_can_say_which_arguments_are_only_read() {
    isolated(|| {
        let mut options = LoadOptions::default();
        options.forbid_staging = true;
        // SAFETY: the library is our fixture.
        let strict = unsafe { Module::load_with(fixture("modern/kernels.so"), &options) }.unwrap();
        let (add, fixed) = (strict.function("add_f32").unwrap(), protected(&floats(&[1.0; 4])));
        let sum = floats(&[0.0; 4]);
        assert_fails(add.run((&fixed, &fixed, &sum)), "ValueError", &["only_reading"]);
        // SAFETY: the kernel writes only its last argument, and the model none.
        let (from_rust, from_c, mlp, lenient) = unsafe {
            let for_c = registry::get_unchecked("packrt.FunctionOnlyReading").unwrap();
            let mlp = Model::new(&load("modern/mlp.so"), Device::CPU).unwrap().function("main");
            (
                add.only_reading(&[0, 1]),
                for_c.call::<Function>((&add, 0, 1)).unwrap(),
                packrt::Function::from(mlp.unwrap()).only_reading(&[0]),
                load("modern/kernels.so").function("add_f32").unwrap().only_reading(&[0, 1]),
            )
        };
        for add in [&from_rust, &from_c] {
            sum.copy_from_slice(&[0f32; 4]).unwrap();
            add.run((&fixed, &fixed, &sum)).unwrap();
            assert_eq!(sum.to_vec::<f32>().unwrap(), [2.0; 4]);
        }
        mlp.run((protected(&Tensor::zeros::<f32>([1, 16], Device::CPU).unwrap()),)).unwrap();
        assert_eq!(staged(), 0);
        assert_fails(from_rust.run((&fixed,)), "TypeError", &["positions [0, 1]", "only 1"]);
        assert!(lenient.run((&fixed, &fixed, &fixed)).is_err());
        assert_fails(registry::get("packrt.FunctionOnlyReading"), "KeyError", &["native"]);
    });
}
