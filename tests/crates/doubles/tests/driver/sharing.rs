//! Working inside an application that has its own streams, devices and graphs.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use packrt::{Model, Stream, registry};

use crate::support::{self, assert_fails, floats, isolated};
use crate::*;

mod exports {
    packrt::export_c_symbols!();
}

unsafe extern "C" {
    fn TVMFFIEnvSetStream(kind: i32, id: i32, stream: *mut c_void, old: *mut *mut c_void) -> i32;
    fn TVMFFITensorFromDLPackVersioned(
        from: *mut c_void,
        _: i32,
        _: i32,
        out: *mut *mut c_void,
    ) -> i32;
    fn TVMFFIObjectDecRef(object: *mut c_void) -> i32;
}

/// Runs `body` on the application's stream, as a tvm-ffi host does.
pub fn on_stream<T>(stream: *mut c_void, body: impl FnOnce() -> T) -> T {
    let (kind, mut previous) = (gpu(0).kind().code(), null_mut());
    // SAFETY: the tests only destroy a stream after this has returned.
    let set =
        |stream, previous| assert_eq!(unsafe { TVMFFIEnvSetStream(kind, 0, stream, previous) }, 0);
    set(stream, &raw mut previous);
    let result = body();
    set(previous, null_mut());
    result
}

pub fn library(case: &str) -> Module {
    support::load(&format!("gpu/{}/{case}.so", by_vendor("cuda-ptx", "rocm")))
}

pub fn on_gpu(values: &[f32]) -> Tensor {
    floats(values).copy_to(gpu(0)).unwrap()
}

/// The application's view of `tensor`'s memory, which `owner` keeps.
pub fn borrowed(tensor: &Tensor, owner: Arc<()>) -> Tensor {
    // SAFETY: the tests keep `tensor` for longer than its views.
    unsafe {
        Tensor::from_raw_parts(
            tensor.as_ptr(),
            0,
            tensor.shape(),
            None,
            tensor.dtype(),
            gpu(0),
            owner,
        )
    }
    .unwrap()
}

#[test]
fn a_native_callee_runs_with_its_tensors_device_current() {
    isolated(|| {
        let folder = tempfile::tempdir().unwrap();
        let source = "int double_current_device(void);
            int __tvm_ffi_current(void *self, void *args, int count, long *result) {
                result[0] = 1, result[1] = double_current_device();
                return 0;
            }";
        let path = folder.path().join("callee.so");
        support::compile_c(source, &path, &[&variable("DOUBLE_LIBRARY")]);
        let (tensor, before) = (integers(1, gpu(1)), double::current_device());
        let current = support::try_load(path).unwrap().function("current").unwrap();
        assert_eq!(current.call::<i32>((&tensor,)).unwrap(), 1);
        assert_eq!(double::current_device(), before);

        registry::get("__tvm_set_device").unwrap().run((gpu(1).kind().code(), 1)).unwrap();
        assert_eq!(current.call::<i32>(()).unwrap(), 1);
        assert_eq!(current.call::<i32>((&integers(1, gpu(0)),)).unwrap(), 0);
        assert_eq!(double::current_device(), 1);
    });
}

#[test]
fn a_warm_launch_on_borrowed_memory_and_a_borrowed_stream_takes_two_calls() {
    isolated(|| {
        let (vadd, x, sum) =
            (library("vadd").function("vadd").unwrap(), on_gpu(&[1.0]), on_gpu(&[0.0]));
        let (stream, owner) = (double::create_stream(0), Arc::new(()));
        let launch = || {
            let views = [&x, &sum].map(|tensor| borrowed(tensor, owner.clone()));
            on_stream(stream, || vadd.run((&views[0], &views[0], &views[1])).unwrap());
            // SAFETY: the owner does nothing with the memory.
            views.into_iter().for_each(|view| unsafe { view.drop_in_stream_order() });
        };
        launch();
        let expected = by_vendor(
            ["cuCtxGetCurrent", "cuLaunchKernel"],
            ["hipGetDevice", "hipModuleLaunchKernel"],
        );
        assert_eq!(double::calls_of(launch), expected);
        assert_eq!((Arc::strong_count(&owner), double::last_launch().stream), (1, stream.addr()));
        assert_eq!(sum.to_vec::<f32>().unwrap(), [0.0], "nothing has waited for that stream");
        gpu(0).synchronize().unwrap();
        assert_eq!(sum.to_vec::<f32>().unwrap(), [2.0]);
    });
}

#[test]
fn imported_memory_goes_back_at_once_only_to_an_owner_that_orders_it() {
    isolated(|| {
        let (reverse, out, owner) = (reverse(&[]), integers(4, gpu(0)), Arc::new(()));
        let view = borrowed(&out, owner.clone());
        reverse.run((0, &view, 1, 4, 16)).unwrap();
        let kept = view.clone();
        // SAFETY: the owner does nothing with the memory.
        unsafe { view.drop_in_stream_order() };
        drop(kept);
        assert_eq!(Arc::strong_count(&owner), 2);
        gpu(0).synchronize().unwrap();
        assert_eq!(Arc::strong_count(&owner), 1);

        // A changed export does not come back as the tensor that it was.
        let managed = out.to_managed::<packrt::dlpack_rs::ffi::DLManagedTensorVersioned>().unwrap();
        reverse.run((0, &out, 1, 4, 16)).unwrap();
        // SAFETY: the export is new, and the import's handle is released once.
        let calls = double::calls_of(|| unsafe {
            (*managed.as_ptr()).dl_tensor.dtype = DataType::U32.into();
            let mut handle = null_mut();
            assert_eq!(
                TVMFFITensorFromDLPackVersioned(managed.as_ptr().cast(), 0, 0, &mut handle),
                0
            );
            TVMFFIObjectDecRef(handle);
        });
        assert_eq!(calls, [""; 0]);
    });
}

#[test]
fn memory_that_a_departed_stream_uses_goes_to_nobody_else_and_does_not_pile_up() {
    isolated(|| {
        let (reverse, stream) = (reverse(&[]), double::create_stream(0));
        double::select_device(0);
        let out = Tensor::empty([4], DataType::I32, gpu(0)).unwrap();
        on_stream(stream, || reverse.run((7, &out, 1, 4, 16)).unwrap());
        double::destroy_stream(stream);
        drop(out);
        let kept = integers(4, gpu(0));
        assert_eq!(kept.to_vec::<i32>().unwrap(), [0; 4]);
        (0..200).for_each(|_| drop(integers(4, gpu(0))));
        double::synchronize();
        assert_eq!(kept.to_vec::<i32>().unwrap(), [0; 4]);
        assert!(double::live()[0] < 16, "{:?}", double::live());
    });
}

#[test]
fn streams_that_take_turns_stop_waiting_for_the_device() {
    isolated(|| {
        let model = Model::new(&library("mlp"), gpu(0)).unwrap();
        let input = Tensor::zeros::<f32>([4, 32], gpu(0)).unwrap();
        let streams = [double::create_stream(0), double::create_stream(0)];
        let call =
            |stream| on_stream(stream, || drop(model.call::<Tensor>("main", (&input,)).unwrap()));
        (0..100).for_each(|_| streams.into_iter().for_each(call));
        let allocations = double::live()[0];
        for _ in 0..100 {
            let calls = double::calls_of(|| streams.into_iter().for_each(call));
            assert!(!calls.iter().any(|call| call.contains("Synchronize")), "{calls:?}");
        }
        assert_eq!(double::live()[0], allocations);
    });
}

#[test]
fn owners_do_not_pile_up_behind_a_departed_stream() {
    isolated(|| {
        let (out, owner) = (integers(4, gpu(0)), Arc::new(()));
        on_stream(double::create_stream(0), || ());
        (0..200).for_each(|_| drop(borrowed(&out, owner.clone())));
        assert!(Arc::strong_count(&owner) < 40);
    });
}

#[test]
fn dropping_an_adopted_stream_still_ends_its_downloads() {
    isolated(|| {
        let (from, to) = (on_gpu(&[1.0, 2.0]), floats(&[0.0; 2]));
        // SAFETY: the stream is never destroyed.
        let stream = unsafe { Stream::from_native(gpu(0), double::create_stream(0)) }.unwrap();
        stream.copy(&from, &to).unwrap();
        drop(stream);
        assert_eq!(*to.read::<f32>().unwrap(), [1.0, 2.0]);
    });
}

#[test]
fn the_per_thread_stream_works_on_its_own_thread() {
    isolated(|| {
        let reverse = reverse(&[]);
        // SAFETY: both drivers give this handle to a stream that always exists.
        let adopt = || unsafe { Stream::from_native(gpu(0), without_provenance_mut(2)) }.unwrap();
        let (own, out) = (adopt(), integers(2, gpu(0)));
        gpu(0).synchronize().unwrap();
        own.make_current().unwrap();
        reverse.run((3, &out, 1, 2, 8)).unwrap();
        assert_eq!(double::last_launch().stream, 2);
        let other = || {
            assert_ne!(adopt(), own);
            assert_fails(own.make_current(), "ValueError", &["another thread's default stream"]);
            own.synchronize().unwrap();
            assert_eq!(out.to_vec::<i32>().unwrap(), [4, 3]);
        };
        std::thread::scope(|scope| scope.spawn(other).join().unwrap());
    });
}

/// Leaves more waiting for the application's streams than packrt lets pile up.
fn pile_up(tensor: &Tensor, owner: &Arc<()>) {
    (0..50).for_each(|_| drop((integers(4, gpu(0)), borrowed(tensor, owner.clone()))));
    gpu(0).trim_memory().unwrap();
}

#[test]
fn no_thread_waits_for_the_device_while_another_captures() {
    isolated(|| {
        let (reverse, out, owner) = (reverse(&[]), integers(4, gpu(0)), Arc::new(()));
        let launch = || reverse.run((7, &out, 1, 4, 16)).unwrap();
        let elsewhere = |job: &(dyn Fn() + Sync)| {
            std::thread::scope(|scope| scope.spawn(job).join().unwrap());
        };
        let [departed, stream] = [(); 2].map(|()| double::create_stream(0));
        on_stream(departed, launch);
        let _graph = double::capture(stream, || {
            on_stream(stream, || {
                launch();
                elsewhere(&|| pile_up(&out, &owner));
                elsewhere(&|| {
                    _ = assert_fails(gpu(0).synchronize(), "RuntimeError", &["captured"])
                });
            });
            elsewhere(&|| pile_up(&out, &owner));
            pile_up(&out, &owner);
        });
        gpu(0).synchronize().unwrap();
        gpu(0).trim_memory().unwrap();
        assert_eq!((Arc::strong_count(&owner), double::live()[0]), (1, 1));
    });
}

#[test]
fn nor_if_the_capture_has_had_nothing_but_a_launch() {
    isolated(|| {
        let (reverse, out, owner) = (reverse(&[]), integers(4, gpu(0)), Arc::new(()));
        let (launch, stream) =
            (|| reverse.run((7, &out, 1, 4, 16)).unwrap(), double::create_stream(0));
        launch();
        let _graph = double::capture(stream, || {
            on_stream(stream, launch);
            std::thread::scope(|scope| scope.spawn(|| pile_up(&out, &owner)).join().unwrap());
        });
    });
}

#[test]
fn a_failed_wait_does_not_count() {
    isolated(|| {
        let (reverse, out, owner) = (reverse(&[]), integers(4, gpu(0)), Arc::new(()));
        let launch = || reverse.run((7, &borrowed(&out, owner.clone()), 1, 4, 16)).unwrap();
        let own = Stream::new(gpu(0)).unwrap();
        let whole = by_vendor(c"cuCtxSynchronize", c"hipDeviceSynchronize");
        for (stream, call) in
            [(double::create_stream(0), whole), (own.native_handle(), c"StreamSynchronize")]
        {
            let wait = || if call == whole { gpu(0).synchronize() } else { own.synchronize() };
            on_stream(stream, launch);
            double::fail(call, 1);
            assert!(wait().is_err());
            assert_eq!(Arc::strong_count(&owner), 2, "the kernel has not run");
            gpu(0).synchronize().unwrap();
            assert_eq!(Arc::strong_count(&owner), 1);
        }
    });
}

#[test]
fn the_vendors_host_memory_is_pinned() {
    isolated(|| {
        let host: Device = by_vendor("cuda_host", "rocm_host").parse().unwrap();
        let tensor = floats(&[1.0, 2.0]).copy_to(host).unwrap();
        assert!(double::is_pinned(tensor.as_ptr()) && !double::is_pinned(floats(&[1.0]).as_ptr()));
        assert_eq!((tensor.device(), &*tensor.read::<f32>().unwrap()), (host, &[1.0, 2.0][..]));
    });
}

#[test]
fn an_exported_view_has_no_byte_offset() {
    isolated(|| {
        let whole = on_gpu(&[1.0, 2.0, 3.0]);
        let managed = whole
            .slice(0, 1..)
            .unwrap()
            .to_managed::<packrt::dlpack_rs::ffi::DLManagedTensor>()
            .unwrap();
        // SAFETY: the structure was just exported, and nothing else has it.
        let (raw, back) =
            unsafe { (managed.as_ref().dl_tensor, Tensor::from_managed(managed).unwrap()) };
        assert_eq!((raw.data, raw.byte_offset), (whole.as_ptr().wrapping_byte_add(4), 0));
        assert_eq!(back.to_vec::<f32>().unwrap(), [2.0, 3.0]);
    });
}

#[test]
fn a_file_of_device_code_loads_with_its_signatures() {
    isolated(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(by_vendor("reverse.CUBIN", "reverse.hsaco"));
        std::fs::write(&path, compiled_image(REVERSE)).unwrap();
        let error = support::try_load(&path).unwrap_err();
        assert!(error.message().contains("reverse.tvm_meta.json"), "{error}");
        let signatures = r#"{"func_info": {"reverse": {"arg_types": ["int32", "handle"],
            "launch_param_tags": ["blockIdx.x", "threadIdx.x", "tir.use_dyn_shared_memory"]}}}"#;
        std::fs::write(path.with_extension("tvm_meta.json"), signatures).unwrap();
        assert_reverses(&support::try_load(&path).unwrap().function("reverse").unwrap(), gpu(0));
    });
}
