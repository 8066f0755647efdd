//! Native objects, functions that take their model, and kinds of module.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use packrt::{
    DataType, Device, Function, Model, Module, Native, NativeType, RunningModel, Shape, Tensor,
    Value, ValueRef, registry,
};

use super::blobs::{CONTEXT, numbers, program_calling, text};
use crate::support::{assert_fails, compile_c, fixture, floats, isolated, load, try_load};

struct Token(#[allow(dead_code, reason = "it is only counted")] Arc<()>);
/// It has the same key as `Token`, so only the Rust type tells them apart.
struct Impostor;
struct Reserved;

impl NativeType for Token {
    const TYPE_KEY: &'static str = "test.Token";
}

impl NativeType for Impostor {
    const TYPE_KEY: &'static str = "test.Token";
}

impl NativeType for Reserved {
    const TYPE_KEY: &'static str = "ffi.Tensor";
}

#[test]
fn a_native_object_is_only_its_own_type_and_goes_with_its_last_holder() {
    let holders = Arc::new(());
    let token = Value::from(Native::new(Token(holders.clone())).unwrap());
    let take = Function::new(|token: Native<Token>| token);
    let again: Value = take.call((&token,)).unwrap();
    assert_fails(token.get::<Native<Impostor>>(), "TypeError", &["test.Token"]);
    assert_fails(take.run((floats(&[]),)), "TypeError", &["test.Token", "Tensor"]);
    assert_fails(Native::new(Reserved), "ValueError", &["ffi.Tensor"]);
    drop(token);
    assert_eq!(Arc::strong_count(&holders), 2);
    drop(again);
    assert_eq!(Arc::strong_count(&holders), 1);
}

#[test]
fn a_function_that_asks_for_its_model_gets_it() {
    let host = |model: RunningModel<'_>| *model.devices().last().unwrap();
    packrt::register("extending.host", host).unwrap();
    let code: [&[i64]; 2] = [&[1, 0, 1, 1, CONTEXT], &[2, 0]];
    let model =
        Model::new(&program_calling(&["extending.host"], 0, 1, &code).unwrap(), Device::CPU);
    assert_eq!(model.unwrap().call::<Device>("main", ()).unwrap(), Device::CPU);
    let direct = registry::get("extending.host").unwrap().run((7,));
    assert_fails(direct, "TypeError", &["the running model"]);
}

/// The interpreter makes tensors without calling the built-ins, as long as those are its own.
#[test]
fn a_replaced_built_in_is_called_in_bytecode_and_compiled_mode() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    isolated(|| {
        let input = Tensor::zeros::<f32>([2, 16], Device::CPU).unwrap();
        let calls = |library: &str| {
            let model = Model::new(&load(library), Device::CPU).unwrap();
            model.call::<Value>("main", (&input,)).unwrap();
            CALLS.swap(0, Relaxed)
        };
        for name in ["vm.builtin.alloc_tensor", "vm.builtin.make_shape"] {
            // SAFETY: it gets only the arguments that the model meant for it.
            let original = unsafe { registry::get_unchecked(name) }.unwrap();
            let inner = original.clone();
            let counting = move |args: &[ValueRef<'_>]| {
                CALLS.fetch_add(1, Relaxed);
                inner.call(args)
            };
            registry::replace(name, Function::packed(counting));
            let in_bytecode = calls("modern/mlp.so");
            assert!(in_bytecode > 0 && in_bytecode == calls("modern/mlp_compiled.so"), "{name}");
            registry::replace(name, original);
        }
        let refuse = |model: RunningModel<'_>,
                      _: Shape,
                      _: i64,
                      _: DataType,
                      _: &str|
         -> packrt::Result<()> {
            Err(packrt::Error::new(
                packrt::ErrorKind::VALUE,
                format!("not on {:?}", model.devices()),
            ))
        };
        registry::replace("vm.builtin.alloc_storage", refuse);
        for library in ["modern/mlp.so", "modern/mlp_compiled.so"] {
            let model = Model::new(&load(library), Device::CPU).unwrap();
            assert_fails(model.call::<Value>("main", (&input,)), "ValueError", &["not on [cpu]"]);
        }
    });
}

#[test]
fn an_allocation_that_fails_is_the_same_error_in_bytecode_and_compiled_mode() {
    let [bytecode, compiled] = ["control", "control_compiled"].map(|name| {
        let model = Model::new(&load(&format!("modern/{name}.so")), Device::CPU).unwrap();
        let failure = model.call::<Value>("ones", (Shape::new([1 << 25, 1 << 25]),));
        assert_fails(failure, "MemoryError", &["cannot allocate", "bytes on cpu"])
    });
    assert_eq!(bytecode.message().rsplit(": ").next(), compiled.message().rsplit(": ").next());
}

#[test]
fn a_classic_loader_reads_its_own_payload_from_the_stream() {
    let entries = [text("_lib"), text("counted"), vec![42], text("_import_tree")].concat();
    let blob = [&3u64.to_le_bytes()[..], &entries, &numbers(&[0, 1, 1]), &numbers(&[1])].concat();
    let bytes: Vec<_> = blob.len().to_le_bytes().iter().chain(&blob).map(u8::to_string).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("classic.so");
    compile_c(
        &format!("const unsigned char __tvm_dev_mblob[] = {{{}}};", bytes.join(",")),
        &path,
        &[],
    );
    assert_fails(try_load(&path), "NotImplementedError", &["`counted`"]);
    let loader = |payload: &mut dyn std::io::Read| {
        let mut byte = [0];
        payload.read_exact(&mut byte)?;
        Ok(Module::from_functions("counted", [("byte", Function::new(move || byte[0]))]))
    };
    Module::register_classic_loader("counted", loader).unwrap();
    assert_fails(Module::register_classic_loader("counted", loader), "ValueError", &["counted"]);
    assert_eq!(try_load(&path).unwrap().function("byte").unwrap().call::<i64>(()).unwrap(), 42);
}

#[test]
fn a_constructor_may_load_another_library_in_place() {
    const SOURCE: &str = r#"
        typedef struct { const char* data; long size; } Bytes;
        int TVMFFIFunctionGetGlobal(Bytes*, void**), TVMFFIFunctionCall(void*, void*, int, void*);
        int __tvm_ffi_f(void) { return 0; }
        __attribute__((constructor)) static void start(void) {
          void *inner, *result[2] = {0};
          TVMFFIFunctionGetGlobal(&(Bytes){"inner", 5}, &inner);
          TVMFFIFunctionCall(inner, 0, 0, result);
        }"#;
    fn in_place(path: &std::path::Path) -> packrt::Result<Module> {
        let mut options = packrt::LoadOptions::default();
        options.in_place = true;
        // SAFETY: both libraries are this test's own, and neither file changes.
        unsafe { Module::load_with(path, &options) }
    }
    isolated(|| {
        let folder = tempfile::tempdir().unwrap();
        compile_c(SOURCE, &folder.path().join("outer.so"), &[]);
        let (sender, loaded) = std::sync::mpsc::channel();
        let inner = move || sender.send(in_place(&fixture("modern/c_kernel.so"))).unwrap();
        packrt::register("inner", inner).unwrap();
        in_place(&folder.path().join("outer.so")).unwrap();
        assert_eq!(loaded.try_recv().unwrap().unwrap().function_names(), ["triple"]);
    });
}
