//! What a service needs of a model: a function's handle, limits of its own, and calls to await.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};

use packrt::{
    Cancellation, Device, Executor, Function, Model, Module, ModuleKind, Port, Result, Signature,
    Tensor, Weights, parallel,
};

use crate::support::{assert_fails, fixture, floats, isolated, load, npy, unaligned};

fn model(path: &str) -> Model {
    Model::new(&load(path), Device::CPU).unwrap()
}

fn ids(batch: usize) -> [(&'static str, Tensor); 2] {
    let ids = Tensor::from_slice(&[4i64, 1].repeat(batch), [batch, 2]).unwrap();
    [("weights", floats(&vec![2.0; batch])), ("input.1", ids)]
}

fn zeros<const N: usize>(shape: [usize; N]) -> Tensor {
    Tensor::zeros::<f32>(shape, Device::CPU).unwrap()
}

/// A model whose `main` takes nothing and runs `body`.
fn running(body: impl Fn() -> Result<()> + Send + Sync + 'static) -> Model {
    model_of(Function::new(body), &[])
}

fn model_of(main: Function, inputs: &[&str]) -> Model {
    #[derive(Clone)]
    struct Running(Function, Vec<Port>);

    impl ModuleKind for Running {
        fn kind(&self) -> &str {
            "running"
        }

        fn function(&self, _: &Module, _: &str) -> Result<Option<Function>> {
            Ok(None)
        }

        fn function_names(&self) -> Vec<String> {
            Vec::new()
        }

        fn executor(&self, _: &Module, _: Device) -> Result<Option<Box<dyn Executor>>> {
            Ok(Some(Box::new(self.clone())))
        }
    }

    impl Executor for Running {
        fn device(&self) -> Device {
            Device::CPU
        }

        fn functions(&self) -> Vec<(String, Function, Signature)> {
            vec![("main".into(), self.0.clone(), Signature::new(self.1.clone(), vec![]))]
        }
    }

    let inputs = inputs.iter().copied().map(Port::new).collect();
    Model::new(&Module::new(Running(main, inputs)), Device::CPU).unwrap()
}

const NOTHING: &[(usize, Tensor)] = &[];

fn wait_for<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (waker, mut future) = (Arc::new(Unpark(thread::current())).into(), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn inputs_and_outputs_go_by_name_or_position() -> Result<()> {
    let (main, [weights, input]) = (model("modern/described.so").function("main")?, ids(1));
    for outputs in [main.run(&ids(1))?, main.run(&[(1, &weights.1), (0, &input.1)])?] {
        assert_eq!(outputs["total"].to_vec::<f32>()?, [110.0]);
        assert_eq!((outputs[0].shape(), outputs.len()), (&[1, 2, 2][..], 2));
        assert!(outputs.get("absent").is_none() && outputs.get(2).is_none());
    }
    let expected = [r#"expected the inputs ["input.1", "weights"]"#];
    assert_fails(main.run(&[weights.clone(), weights.clone()]), "InputError", &expected);
    assert_fails(main.run(&[(0, &input.1), (2, &weights.1)]), "InputError", &["got [0, 2]"]);
    assert_fails(main.run(&[input.clone(), weights, input]), "InputError", &expected);

    let unnamed = model("modern/mlp.so").function("main")?.run(&[("x", zeros([3, 16]))])?;
    assert_eq!(unnamed["0"].as_ptr(), unnamed[0].as_ptr());
    Ok(())
}

#[test]
fn kernels_write_to_the_callers_tensors() -> Result<()> {
    const BATCH: usize = 4096;
    let peak = |rows: &Tensor| {
        let model = model("modern/described.so");
        let outputs = model.function("main")?.run_into(&ids(BATCH), &[("rows", rows)])?;
        assert_eq!(outputs["rows"].as_ptr(), rows.as_ptr());
        assert_eq!(outputs["total"].to_vec::<f32>()?, [110.0 * BATCH as f32]);
        assert_eq!(rows.to_vec::<f32>()?, [8.0, 80.0, 2.0, 20.0].repeat(BATCH));
        Ok::<_, packrt::Error>(model.stats().peak)
    };
    let rows = || zeros([BATCH, 2, 2]);
    let copied = peak(&unaligned(&rows()))?;
    assert!(peak(&rows())? + rows().byte_len() / 2 < copied);
    assert_eq!(peak(&rows().permute([0, 2, 1])?)?, copied);

    let main = model("modern/described.so").function("main")?;
    let into = |outputs: &[(&str, &Tensor)]| main.run_into(&ids(1), outputs);
    assert_fails(into(&[("rows", &zeros([4]))]), "InputError", &["float32[1, 2, 2]", "float32[4]"]);
    assert_fails(into(&[("row", &zeros([4]))]), "InputError", &["total", "row"]);
    assert_fails(into(&[("total", &zeros([])), ("total", &zeros([]))]), "InputError", &["once"]);
    let frozen = zeros([1, 2, 2]);
    frozen.make_read_only()?;
    assert!(into(&[("rows", &frozen)]).is_err() && frozen.to_vec::<f32>()? == [0.0; 4]);
    Ok(())
}

#[test]
fn every_executor_fills_the_callers_tensors_even_over_an_input() -> Result<()> {
    let data = npy(fixture("classic/data/mlp.data.npy"));
    let rows = Tensor::from_slice(&Vec::from_iter((0..48).map(|x| x as f32 / 9.0)), [3, 16])?;
    for (path, input) in [
        ("classic/mlp_factory.so", &data),
        ("modern/mlp.so", &rows),
        ("modern/mlp_compiled.so", &rows),
    ] {
        let main = model(path).function("main")?;
        let (expected, input) = (main.run(&[(0, input)])?[0].clone(), input.copy_to(Device::CPU)?);
        let over_input = input.view(expected.shape(), expected.dtype(), 0)?;
        for place in [Tensor::zeros::<f32>(expected.shape(), Device::CPU)?, over_input] {
            main.run_into(&[(0, &input)], &[(0, &place)])?;
            assert_eq!(place.to_vec::<f32>()?, expected.to_vec::<f32>()?, "{path}");
        }
        assert_fails(main.run_into(&[(0, &input)], &[(9, &expected)]), "InputError", &["9"]);
    }
    Ok(())
}

#[test]
fn a_call_past_the_memory_limit_fails_and_the_next_works() -> Result<()> {
    let free = model("modern/described.so");
    let limited = free.with_memory_limit(1 << 20);
    assert_fails(limited.run(&ids(100_000)), "MemoryError", &["memory limit is 1048576"]);
    for _ in 0..50 {
        assert_eq!(limited.run(&ids(10_000))?["rows"].len(), 40_000);
    }
    free.run(&ids(100_000))?;
    let (stats, others) = (limited.stats(), free.stats());
    assert_eq!((stats.calls, stats.failures, stats.in_use, stats.weights), (51, 1, 0, 40));
    assert!((160_000..=1 << 20).contains(&stats.peak) && others.peak > 1_600_000);
    assert_eq!((others.calls, others.memory_limit), (1, None));
    Ok(())
}

#[test]
fn the_limit_covers_the_workers_and_all_running_calls() -> Result<()> {
    let on_each_thread = || {
        parallel::launch(None, |task| {
            let held = Tensor::zeros::<u8>([1000], Device::CPU);
            task.barrier().and(held).map(drop)
        })
    };
    let model = running(on_each_thread).with_threads(3)?;
    model.with_memory_limit(3000).call::<()>("main", ())?;
    assert_fails(model.with_memory_limit(2999).call::<()>("main", ()), "MemoryError", &[]);
    Ok(())
}

#[test]
fn a_workspace_that_was_freed_does_not_count_against_the_limit() -> Result<()> {
    const SIZE: usize = 1 << 20;
    let model = running(|| {
        let data = packrt::__abi::TVMBackendAllocWorkspace(1, 0, SIZE as u64, 2, 32);
        assert!(!data.is_null());
        // SAFETY: the workspace is not used again.
        assert_eq!(unsafe { packrt::__abi::TVMBackendFreeWorkspace(1, 0, data) }, 0);
        Tensor::zeros::<u8>([SIZE], Device::CPU).map(drop)
    });
    model.with_memory_limit(SIZE * 3 / 2).call("main", ())
}

#[test]
fn an_output_written_over_an_input_leaves_the_other_results_whole() -> Result<()> {
    let swap = Function::new(|a: Tensor, b: Tensor| (b, a));
    let main = model_of(swap, &["a", "b"]).function("main")?;
    let (a, b) = (floats(&[1.0]), floats(&[2.0]));
    main.run_into(&[("a", &a), ("b", &b)], &[(0, &a), (1, &b)])?;
    assert_eq!((a.to_vec::<f32>()?, b.to_vec::<f32>()?), (vec![2.0], vec![1.0]));
    let outputs = main.run_into(&[("a", &a), ("b", &b)], &[(0, &a)])?;
    assert_eq!((a.to_vec::<f32>()?, outputs[1].to_vec::<f32>()?), (vec![1.0], vec![2.0]));
    Ok(())
}

#[test]
fn integer_results_never_lie_in_a_tensor_of_another_type() -> Result<()> {
    let ending = std::env::consts::DLL_SUFFIX;
    let main = model(&format!("../../examples/assets/digits{ending}")).function("main")?;
    let floats = Tensor::from_slice(&[0.5f64; 2], [2])?;
    assert_fails(main.run_into(&[(0, &zeros([2, 64]))], &[(1, &floats)]), "InputError", &["int64"]);
    assert_eq!(floats.to_vec::<f64>()?, [0.5; 2]);
    Ok(())
}

#[test]
fn each_model_has_its_own_threads() -> Result<()> {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let note = seen.clone();
    let model = running(move || {
        parallel::launch(None, |task| {
            note.lock().unwrap().insert(format!("{:?}", thread::current().id()));
            assert_eq!(task.count(), parallel::thread_count());
            task.barrier()
        })
    });
    let (one, three, four) =
        (model.with_threads(1)?, model.with_threads(3)?, model.with_threads(4)?);
    for (model, total) in [(&one, 1), (&three, 3), (&four, 6), (&three.with_memory_limit(0), 6)] {
        model.call::<()>("main", ())?;
        assert_eq!(seen.lock().unwrap().len(), total);
    }
    assert_eq!((three.stats().threads, model.stats().threads), (3, parallel::thread_count()));
    assert_fails(model.with_threads(0), "ValueError", &["with_threads", "got 0"]);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_models_threads_end_with_it() {
    isolated(|| {
        let count = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let (before, model) = (count(), running(|| parallel::launch(None, |task| task.barrier())));
        for _ in 0..30 {
            let main = model.with_threads(4).unwrap().function("main").unwrap();
            wait_for(main.run_async(NOTHING)).unwrap();
        }
        while count() > before {
            thread::yield_now();
        }
    });
}

#[test]
fn a_large_kernel_stops_between_its_tasks() {
    isolated(|| {
        parallel::set_thread_count(1).unwrap();
        let (model, polls) = (model("modern/described.so"), AtomicUsize::new(0));
        let stop_at = |last| {
            polls.store(0, Relaxed);
            let check = || match polls.fetch_add(1, Relaxed) < last {
                true => Ok(()),
                false => Err(packrt::Error::new(packrt::ErrorKind::TIMEOUT, "late")),
            };
            Cancellation::polling(&check, || model.run(&ids(1 << 18)))
        };
        assert_eq!(
            stop_at(usize::MAX).unwrap()["rows"].to_vec::<f32>().unwrap(),
            [8.0, 80.0, 2.0, 20.0].repeat(1 << 18)
        );
        assert!(polls.load(Relaxed) > 200);
        assert_fails(stop_at(100), "TimeoutError", &["late"]);
        assert_eq!(polls.load(Relaxed), 101);
    });
}

#[test]
fn a_call_can_be_awaited() -> Result<()> {
    let main = model("modern/described.so").function("main")?;
    let pending: Vec<_> = (1..20).map(|batch| main.run_async(&ids(batch))).collect();
    for (batch, call) in (1..).zip(pending) {
        assert_eq!(wait_for(call)?["total"].to_vec::<f32>()?, [110.0 * batch as f32]);
    }
    assert_fails(wait_for(main.run_async(&ids(1)[..1])), "InputError", &["expected the inputs"]);
    Ok(())
}

#[test]
fn dropping_a_future_stops_its_call_or_keeps_it_from_starting() -> Result<()> {
    let ((started, has_started), count) = (mpsc::channel(), AtomicUsize::new(0));
    let model = running(move || {
        let is_first = count.fetch_add(1, Relaxed) == 0;
        started.send(()).unwrap();
        while is_first && Cancellation::check().is_ok() {}
        Ok(())
    });
    let main = model.with_threads(1)?.function("main")?;
    let [endless, queued, last] = [(); 3].map(|()| main.run_async(NOTHING));
    has_started.recv().unwrap();
    drop((queued, endless));
    assert!(wait_for(last)?.is_empty());
    assert_eq!(has_started.try_iter().count(), 1);
    Ok(())
}

#[test]
fn weights_load_from_memory() -> Result<()> {
    let contents = |weights: Weights| {
        Vec::from_iter(weights.iter().map(|(name, it)| (name.to_owned(), it.to_bytes().unwrap())))
    };
    let (file, folder) = (fixture("modern/mlp_params.params"), fixture("modern/weights/cache-raw"));
    let bytes = std::fs::read(&file)?;
    assert_eq!(contents(Weights::from_bytes(&bytes)?), contents(Weights::load(&file)?));
    assert_fails(Weights::from_bytes(&bytes[..99]), "ValueError", &["from memory"]);

    let read = |entry: std::fs::DirEntry| (entry.file_name(), std::fs::read(entry.path()).unwrap());
    let owned = Vec::from_iter(std::fs::read_dir(&folder)?.flatten().map(read));
    let mut files =
        Vec::from_iter(owned.iter().map(|(name, it)| (name.to_str().unwrap(), &it[..])));
    assert_eq!(contents(Weights::from_files(&files)?), contents(Weights::load(&folder)?));
    assert_eq!(
        Weights::from_files(&[("./w.params", &bytes[..])])?.len(),
        Weights::load(&file)?.len()
    );
    files.retain(|(name, _)| !name.ends_with("_1.bin"));
    assert_fails(Weights::from_files(&files), "KeyError", &["_1.bin"]);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn bytes_of_a_mapped_file_are_not_held_twice_and_never_change() {
    use std::os::fd::AsRawFd;

    isolated(|| {
        const BYTES: usize = 32 << 20;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("w.params");
        let ones = Tensor::from_slice(&vec![1u8; BYTES], [BYTES]).unwrap();
        Weights::from_iter([("w", ones)]).save(&path).unwrap();
        let file = std::fs::File::open(path).unwrap();
        let (len, access) =
            (file.metadata().unwrap().len() as usize, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: nothing else has the file, and the mapping stays for good.
        let mapped = unsafe {
            let start = libc::mmap(
                std::ptr::null_mut(),
                len,
                access,
                libc::MAP_PRIVATE,
                file.as_raw_fd(),
                0,
            );
            std::slice::from_raw_parts_mut(start.cast::<u8>(), len)
        };
        let resident =
            || ["RssFile", "RssShmem"].map(crate::support::status_bytes).iter().sum::<u64>();
        let before = resident();
        Weights::from_bytes(mapped).unwrap();
        assert!(resident() < before + BYTES as u64 / 4);

        mapped[BYTES / 2] = 7;
        for _ in 0..2 {
            let weights = Weights::from_bytes(mapped).unwrap();
            assert!(weights.get("w").unwrap().read::<u8>().unwrap().contains(&7));
        }
    });
}
