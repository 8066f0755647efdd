//! A complete back end outside the crate: a simulated accelerator with one thread for each stream.
//!
//! Its memory is limited, and a kernel that fails takes the whole device down, as on a GPU.
//! The device tests run on it too.

use std::alloc::{self, Layout};
use std::any::Any;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use packrt::device::{
    self, Address, DeviceApi, DeviceInfo, EventApi, KernelApi, KernelArgument, KernelSignature,
    Launch, MemoryKind, Program, ProgramApi, StreamApi,
};
use packrt::{DataType, DeviceKind, Error, ErrorKind, Module, Result, Stream, Tensor};

/// What a kernel does with its arguments and its number of threads.
type Body = Arc<dyn Fn(&[KernelArgument], usize) -> Result<()> + Send + Sync>;

/// The device. Its programs only name kernels, whose bodies are closures.
pub(crate) struct Simulator {
    /// What the device reports, and so what the runtime enforces.
    pub info: DeviceInfo,
    kernels: Vec<(String, Body)>,
    used: AtomicUsize,
    health: Health,
}

/// The first fault, after which nothing works.
#[derive(Clone, Default)]
struct Health(Arc<OnceLock<Error>>);

impl Health {
    /// What calls other than waits report.
    fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |_| Err(Error::new(ErrorKind::RUNTIME, "the device is lost")))
    }

    fn first_fault(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

impl Simulator {
    /// A device with `memory` bytes and no kernels.
    pub fn new(memory: u64) -> Self {
        let mut info = DeviceInfo::new("simulator");
        info.platform = "example".into();
        info.total_memory = Some(memory);
        info.max_threads_per_block = 256;
        Self { info, kernels: Vec::new(), used: AtomicUsize::new(0), health: Health::default() }
    }

    /// Adds a kernel.
    pub fn with_kernel(
        mut self,
        name: &str,
        body: impl Fn(&[KernelArgument], usize) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.kernels.push((name.into(), Arc::new(body)));
        self
    }
}

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes.max(1), 128)
        .map_err(|cause| Error::new(ErrorKind::OUT_OF_MEMORY, cause.to_string()))
}

// SAFETY: allocations come from the global allocator, and each stream runs its jobs in order.
unsafe impl DeviceApi for Simulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize, _: MemoryKind) -> Result<NonNull<c_void>> {
        self.health.check()?;
        let (layout, total) = (layout(bytes)?, self.info.total_memory.unwrap_or(u64::MAX));
        let full = || Error::new(ErrorKind::OUT_OF_MEMORY, "the simulator's memory is full");
        let take = |used: usize| used.checked_add(bytes).filter(|used| *used as u64 <= total);
        self.used.fetch_update(Relaxed, Relaxed, take).map_err(|_| full())?;
        // SAFETY: `layout` never gives a size of zero.
        NonNull::new(unsafe { alloc::alloc_zeroed(layout) }.cast()).ok_or_else(|| {
            self.used.fetch_sub(bytes, Relaxed);
            full()
        })
    }

    unsafe fn free(&self, handle: NonNull<c_void>, bytes: usize, _: MemoryKind) -> Result<()> {
        // SAFETY: the block came from `allocate` with this size.
        unsafe { alloc::dealloc(handle.as_ptr().cast(), layout(bytes)?) };
        self.used.fetch_sub(bytes, Relaxed);
        self.health.check()
    }

    fn create_stream(&self) -> Result<Box<dyn StreamApi>> {
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new().spawn(|| queue.into_iter().for_each(|job| job()))?;
        Ok(Box::new(Worker { jobs, health: self.health.clone() }))
    }

    unsafe fn load_program(&self, _: &Program, _: Option<&[u8]>) -> Result<Box<dyn ProgramApi>> {
        Ok(Box::new(Library(self.kernels.clone())))
    }
}

type Job = Box<dyn FnOnce() + Send>;

struct Worker {
    jobs: mpsc::Sender<Job>,
    health: Health,
}

impl Worker {
    fn send(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let sent = self.jobs.send(Box::new(job));
        sent.map_err(|_| Error::new(ErrorKind::RUNTIME, "the stream's thread has ended"))
    }

    fn enqueue(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.health.check()?;
        let health = self.health.clone();
        self.send(move || {
            if let Err(fault) = health.check().and_then(|()| work()) {
                let _ = health.0.set(fault);
            }
        })
    }
}

/// This device's memory is the host's, so a host pointer is an address like any other.
fn host(pointer: *const u8) -> Address {
    Address { handle: pointer.cast_mut().cast(), offset: 0 }
}

/// The back end's own type behind one of the runtime's trait objects.
fn own<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(|| Error::new(ErrorKind::VALUE, "not the simulator's"))
}

impl StreamApi for Worker {
    unsafe fn upload(&self, from: *const u8, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: `from` is valid until the copy has run, as `copy` needs, and only gets read.
        unsafe { self.copy(host(from), to, bytes) }
    }

    unsafe fn download(&self, from: Address, to: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: `to` is writable until the copy has run, and host pointers are addresses here.
        unsafe { self.copy(from, host(to), bytes) }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        self.enqueue(move || {
            // SAFETY: the runtime keeps both ranges valid until the stream has passed this job.
            unsafe { from.pointer().copy_to_nonoverlapping(to.pointer(), bytes) };
            Ok(())
        })
    }

    unsafe fn zero(&self, to: Address, bytes: usize) -> Result<()> {
        self.enqueue(move || {
            // SAFETY: the runtime keeps `bytes` at `to` writable until this job has run.
            unsafe { to.pointer().write_bytes(0, bytes) };
            Ok(())
        })
    }

    unsafe fn launch(&self, kernel: &dyn KernelApi, launch: &Launch<'_>) -> Result<()> {
        let (body, arguments) = (own::<Kernel>(kernel)?.0.clone(), launch.arguments.to_vec());
        let threads = launch.grid.iter().chain(&launch.block).product();
        self.enqueue(move || body(&arguments, threads))
    }

    fn record(&self) -> Result<Box<dyn EventApi>> {
        let event = Mark { time: Arc::default(), health: self.health.clone() };
        let time = event.time.clone();
        self.send(move || _ = time.set(Instant::now()))?;
        Ok(Box::new(event))
    }

    fn wait(&self, event: &dyn EventApi) -> Result<()> {
        let time = own::<Mark>(event)?.time.clone();
        self.send(move || _ = time.wait())
    }

    fn synchronize(&self) -> Result<()> {
        self.record()?.synchronize()
    }
}

struct Mark {
    time: Arc<OnceLock<Instant>>,
    health: Health,
}

impl EventApi for Mark {
    fn is_complete(&self) -> Result<bool> {
        self.health.first_fault().map(|()| self.time.get().is_some())
    }

    fn synchronize(&self) -> Result<()> {
        self.time.wait();
        self.health.first_fault()
    }

    fn elapsed_since(&self, start: &dyn EventApi) -> Result<Duration> {
        Ok(*self.time.wait() - *own::<Self>(start)?.time.wait())
    }
}

struct Library(Vec<(String, Body)>);

impl ProgramApi for Library {
    fn kernel(&self, signature: &KernelSignature) -> Result<Box<dyn KernelApi>> {
        match self.0.iter().find(|(name, _)| *name == signature.name) {
            Some((_, body)) => Ok(Box::new(Kernel(body.clone()))),
            None => Err(Error::new(ErrorKind::KEY, "the simulator has no such kernel")),
        }
    }
}

struct Kernel(Body);

impl KernelApi for Kernel {}

fn main() -> Result<()> {
    let simulator = Simulator::new(1 << 20)
        .with_kernel("double", |arguments, threads| {
            if let [KernelArgument::Buffer(data)] = arguments {
                // SAFETY: the kernel is launched with one thread for each element.
                (0..threads).for_each(|at| unsafe { *data.pointer().cast::<f32>().add(at) *= 2.0 });
            }
            Ok(())
        })
        .with_kernel("crash", |_, _| Err(Error::new(ErrorKind::RUNTIME, "illegal address")));
    let device = device::register(DeviceKind::EXTENSION, simulator)?;

    let kernels = [
        KernelSignature::new("double", &[DataType::HANDLE], &["threadIdx.x"]),
        KernelSignature::new("crash", &[], &[]),
    ];
    // SAFETY: the signatures match the bodies above, and the launch below stays in bounds.
    let module = unsafe { Module::from_program(device.kind(), Program::new("sim", "", kernels)) };
    let data = Tensor::from_slice(&[1.0f32, 2.0, 3.0], [3])?.copy_to(device)?;
    module.function("double")?.run((&data, 3))?;
    println!("on {device}: {:?}", data.to_vec::<f32>()?);

    println!("too large: {:?}", Tensor::zeros::<f32>([1 << 20], device).err());
    module.function("crash")?.run(())?;
    println!("after a fault: {:?}", Stream::current(device)?.synchronize().err());
    Ok(())
}
