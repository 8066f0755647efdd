//! What outlives what.

use std::cell::RefCell;
use std::sync::Mutex;
use std::{fs, thread};

use packrt::{Device, Function, Model, Tensor, Value, registry};

use crate::support::{fixture, floats, isolated, load, try_load};

#[test]
fn objects_outlive_the_library_that_made_them() {
    let module = load("modern/cpp_objects.so");
    let adder: Function = module.function("make_adder").unwrap().call((5,)).unwrap();
    let greeting: Value = module.function("greet").unwrap().call(("the world",)).unwrap();
    drop(module);
    assert_eq!(
        (adder.call::<i64>((1,)).unwrap(), greeting.get::<&str>().unwrap()),
        (6, "hello, the world")
    );
}

#[test]
fn a_tensors_deleter_in_a_library_runs_once_after_the_module_has_gone() {
    const SOURCE: &str = r#"
        typedef struct { int type, unused; void* pointer; } Any;
        int TVMFFITensorFromDLPack(void*, int, int, void**);
        static int deletions;
        static void delete(void* managed) { deletions++; }
        static struct { void* data; int device[2], rank, dtype; void *shape, *strides, *offset, *owner, *deleter; }
            managed = {&deletions, {1, 0}, 0, 0x12000, 0, 0, 0, 0, delete};
        int __tvm_ffi_make(void* self, Any* args, int count, Any* result) {
          result->type = 70;
          return TVMFFITensorFromDLPack(&managed, 0, 0, &result->pointer);
        }"#;
    let folder = tempfile::tempdir().unwrap();
    crate::support::compile_c(SOURCE, &folder.path().join("maker.so"), &[]);
    let make = try_load(folder.path().join("maker.so")).unwrap().function("make").unwrap();
    let [first, counter]: [Tensor; 2] = [(); 2].map(|()| make.call(()).unwrap());
    drop(make);
    assert_eq!(counter.to_vec::<i32>().unwrap(), [0]);
    drop(first);
    assert_eq!(counter.to_vec::<i32>().unwrap(), [1]);
}

#[test]
fn each_load_sees_the_files_current_bytes_and_keeps_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.so");
    let versions =
        ["modern/c_kernel.so", "classic/half.so", "modern/cpp_objects.so", "modern/cpp_objects.so"]
            .map(|name| {
                fs::write(&path, fs::read(fixture(name)).unwrap()).unwrap();
                try_load(&path).unwrap()
            });
    fs::write(&path, b"").unwrap();
    let (x, y) = (floats(&[1.0]), floats(&[0.0]));
    versions[0].function("triple").unwrap().run((&x, &y)).unwrap();
    assert_eq!(
        (y.to_vec::<f32>().unwrap(), versions[1].function_names()),
        (vec![3.0], vec!["to_half".to_owned()])
    );
    assert_ne!(versions[2], versions[3]);
    assert_eq!(registry::get("demo.negate").unwrap().call::<i64>((1,)).unwrap(), -1);
}

#[test]
fn a_librarys_registration_does_not_displace_the_programs() {
    isolated(|| {
        registry::replace("demo.negate", |_: i64| 0);
        load("modern/cpp_objects.so");
        assert_eq!(registry::get("demo.negate").unwrap().call::<i64>((1,)).unwrap(), 0);
    });
}

/// Uses the runtime from its destructor: a kernel with a workspace, an error, and a model.
struct Late(Function, Model);

impl Drop for Late {
    fn drop(&mut self) {
        let tensor = floats(&[0.0; 3]);
        self.0.run((&tensor, &floats(&[0.0; 3]))).unwrap();
        assert!(self.0.run((&tensor,)).is_err());
        self.1
            .call::<Value>("main", (Tensor::zeros::<f32>([1, 16], Device::CPU).unwrap(),))
            .unwrap();
    }
}

#[test]
fn destructors_and_exit_handlers_can_use_and_release_everything() {
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    static AT_EXIT: Mutex<Option<Late>> = Mutex::new(None);
    extern "C" fn at_exit() {
        AT_EXIT.lock().unwrap().take();
    }
    isolated(|| {
        let (kernel, model) = (
            load("modern/kernels.so").function("reverse_exp").unwrap(),
            Model::new(&load("modern/mlp.so"), Device::CPU).unwrap(),
        );
        let late = || Late(kernel.clone(), model.clone());
        let before = Device::CPU.memory_stats().unwrap().in_use;
        for round in 0..100 {
            let (first, kept, second) = ((round % 2 == 0).then(late), late(), late());
            // The runtime's own thread-locals come into being before ours in one order, and after in the other.
            thread::spawn(move || (drop(first), LATE.set(Some(kept)), drop(second)))
                .join()
                .unwrap();
        }
        assert_eq!(Device::CPU.memory_stats().unwrap().in_use, before);
        *AT_EXIT.lock().unwrap() = Some(late());
        // SAFETY: the handler is an ordinary function.
        assert_eq!(unsafe { libc::atexit(at_exit) }, 0);
    });
}
