//! What outlives what, and what a long-running process keeps.

use std::cell::RefCell;
use std::sync::Mutex;
use std::{fs, thread};

use packrt::{Device, Function, Model, Tensor, Value, ValueRef, registry};

use crate::support::{fixture, floats, isolated, load, status_bytes, try_load};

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

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_thousand_swaps_keep_only_the_code() {
    isolated(|| {
        let input = Tensor::zeros::<f32>([2, 16], Device::CPU).unwrap();
        let swap = || {
            drop(
                Model::new(&load("modern/mlp.so"), Device::CPU)
                    .unwrap()
                    .call::<Value>("main", (&input,))
                    .unwrap(),
            )
        };
        (0..10).for_each(|_| swap());
        let snapshot = || (descriptors(), Device::CPU.memory_stats().unwrap().in_use);
        let mappings = || fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let (before, mapped, resident) = (snapshot(), mappings(), status_bytes("VmRSS"));
        (0..1000).for_each(|_| swap());
        assert_eq!(snapshot(), before);
        let per_load = (status_bytes("VmRSS") - resident) / 1000;
        let size = fs::metadata(fixture("modern/mlp.so")).unwrap().len();
        assert!(cfg!(sanitized) || per_load < size + (24 << 10), "{per_load} bytes for each load");
        let added = mappings() - mapped;
        assert!(cfg!(sanitized) || added <= 7 * 1000, "{added} mappings for a thousand loads");
    });
}

// The sanitizers cannot run without mappings of their own.
#[cfg(not(sanitized))]
#[test]
fn loading_fails_when_the_table_of_mappings_is_full_and_works_again_after() {
    isolated(|| {
        let (add, x) = (load("modern/kernels.so").function("add_f32").unwrap(), floats(&[1.0]));
        let limit = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let pages = limit.trim().parse::<usize>().unwrap().min(1 << 21);
        let (bytes, flags) = (pages << 12, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: the mapping is this test's own, and is never touched.
        unsafe {
            let filler = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0);
            let mut odd_pages = (1..pages).step_by(2).map(|page| filler.byte_add(page << 12));
            // A system with a far higher limit would take too long to fill.
            if odd_pages.any(|page| libc::mprotect(page, 4096, libc::PROT_READ) != 0) {
                assert!(try_load(fixture("modern/mlp.so")).is_err());
            }
            add.run((&x, &x, &x)).unwrap();
            libc::munmap(filler, bytes);
        }
        Model::new(&load("modern/mlp.so"), Device::CPU).unwrap();
    });
}

#[test]
fn a_million_calls_keep_nothing() {
    isolated(|| {
        let (module, tensor) = (load("modern/kernels.so"), floats(&[1.0; 4]));
        let (reverse_exp, output) = (module.function("reverse_exp").unwrap(), floats(&[0.0; 4]));
        let identity = Function::new(|value: ValueRef<'_>| Value::new(value));
        let round = || {
            reverse_exp.run((&tensor, &output)).unwrap();
            assert!(reverse_exp.run((&tensor,)).is_err());
            assert_eq!(identity.call::<Tensor>((&tensor,)).unwrap().as_ptr(), tensor.as_ptr());
            assert_eq!(
                identity.call::<Value>((&[0u8, 1, 0][..],)).unwrap().get::<&[u8]>().unwrap(),
                [0, 1, 0]
            );
        };
        (0..1000).for_each(|_| round());
        let snapshot = || (descriptors(), Device::CPU.memory_stats().unwrap().in_use);
        let (before, resident) = (snapshot(), status_bytes("RssAnon"));
        (0..250_000).for_each(|_| round());
        assert_eq!(snapshot(), before);
        assert!(cfg!(sanitized) || status_bytes("RssAnon") < resident + (512 << 10));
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
