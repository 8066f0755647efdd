//! A stand-in for Metal that enforces its rules, and runs commands only when they are waited for.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use crate::backend::metal::driver::{Command, Driver, Storage};
use crate::base::{Result, ensure, error, fail, locked};
use crate::device::Address;

const MAX_BUFFER: usize = 1 << 20;
const MAX_THREADS: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Mock(pub(super) Arc<Controls>);

#[derive(Default)]
pub(super) struct Controls {
    pub(super) live_buffers: AtomicUsize,
    pub(super) fail_next_commit: AtomicBool,
    pub(super) last_fast_math: AtomicBool,
    pub(super) commits: AtomicUsize,
    clock: AtomicUsize,
}

struct Buffer {
    bytes: Mutex<Vec<u8>>,
    storage: Storage,
    owner: Mock,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.owner.0.live_buffers.fetch_sub(1, SeqCst);
    }
}

/// A retained buffer and an offset.
pub(super) struct Binding(Arc<Buffer>, usize);

impl Binding {
    fn new(address: Address) -> Self {
        assert_eq!(address.offset % 4, 0, "Metal needs aligned offsets");
        assert!(!address.handle.is_null(), "no mock kernel takes an empty tensor");
        let buffer = address.handle.cast_const().cast();
        // SAFETY: the back end only passes live handles, which came from `Arc::into_raw`.
        unsafe {
            Arc::<Buffer>::increment_strong_count(buffer);
            Self(Arc::from_raw(buffer), address.offset)
        }
    }

    fn read(&self, at: usize, len: usize) -> Vec<u8> {
        locked(&self.0.bytes)[self.1 + at..][..len].to_vec()
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        locked(&self.0.bytes)[self.1 + at..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// One thread of a kernel: its buffers, its scalars, its position and the size of the grid.
type Kernel = fn(&[Binding], &[u64], usize, usize);

fn copy_bytes(buffers: &[Binding], range: &[u64], first: usize, step: usize) {
    let [from, to, len] = [0, 1, 2].map(|index| range[index] as usize);
    (first..len)
        .step_by(step)
        .for_each(|i| buffers[1].write(to + i, &buffers[0].read(from + i, 1)));
}

/// What the kernel of that name in `gpu/metal/scale.so` does.
fn scale_kernel(buffers: &[Binding], scalars: &[u64], i: usize, _: usize) {
    if i < scalars[1] as u32 as usize {
        let x: f32 = bytemuck::pod_read_unaligned(&buffers[1].read(4 * i, 4));
        buffers[0].write(4 * i, &(x * f32::from_bits(scalars[0] as u32)).to_le_bytes());
    }
}

type Step = Box<dyn FnOnce() + Send>;

/// A command buffer, and whether it is going to fail.
type Pending = (Vec<Step>, Submission, Result<()>);

#[derive(Default)]
pub(super) struct Queue(Mutex<VecDeque<Pending>>);

#[derive(Clone)]
pub(super) struct Submission(Arc<Queue>, Arc<OnceLock<Result<f64>>>, Mock);

// SAFETY: buffers are separate vectors, and commands run in order.
unsafe impl Driver for Mock {
    type Queue = Arc<Queue>;
    type Recording = (Vec<Step>, Submission);
    type Submission = Submission;
    /// The submission that signals it.
    type Event = OnceLock<Submission>;
    type Library = String;
    type Pipeline = Kernel;

    fn new_buffer(&self, bytes: usize, storage: Storage) -> Option<NonNull<c_void>> {
        let bytes = Mutex::new((bytes <= MAX_BUFFER).then(|| vec![0xa5; bytes])?);
        self.0.live_buffers.fetch_add(1, SeqCst);
        let buffer = Arc::new(Buffer { bytes, storage, owner: self.clone() });
        NonNull::new(Arc::into_raw(buffer).cast_mut().cast())
    }

    unsafe fn release(&self, buffer: NonNull<c_void>) {
        // SAFETY: this takes back, once, the reference that `new_buffer` left with `Arc::into_raw`.
        drop(unsafe { Arc::<Buffer>::from_raw(buffer.as_ptr().cast()) });
    }

    unsafe fn contents(&self, buffer: NonNull<c_void>) -> NonNull<u8> {
        // SAFETY: a live handle points to the `Buffer` in the `Arc` that `new_buffer` made.
        let buffer = unsafe { buffer.cast::<Buffer>().as_ref() };
        assert_eq!(buffer.storage, Storage::Shared);
        NonNull::new(locked(&buffer.bytes).as_mut_ptr()).unwrap()
    }

    unsafe fn length(&self, buffer: NonNull<c_void>) -> Option<usize> {
        // SAFETY: every mock's handles point to a `Buffer`, and this one has not been released.
        let buffer = unsafe { buffer.cast::<Buffer>().as_ref() };
        Arc::ptr_eq(&buffer.owner.0, &self.0).then(|| locked(&buffer.bytes).len())
    }

    fn allocated_bytes(&self) -> u64 {
        0
    }

    fn new_queue(&self) -> Result<Arc<Queue>> {
        Ok(Arc::default())
    }

    unsafe fn retain_queue(&self, queue: NonNull<c_void>) -> Option<Arc<Queue>> {
        // SAFETY: a mock's queue handle is `Arc::as_ptr` of a live queue, and we add our own count.
        unsafe {
            Arc::<Queue>::increment_strong_count(queue.as_ptr().cast());
            Some(Arc::from_raw(queue.as_ptr().cast()))
        }
    }

    fn queue_handle(queue: &Arc<Queue>) -> *mut c_void {
        Arc::as_ptr(queue).cast_mut().cast()
    }

    fn new_event(&self) -> Result<Self::Event> {
        Ok(OnceLock::new())
    }

    fn compile(&self, source: &str, fast_math: bool) -> Result<String> {
        self.0.last_fast_math.store(fast_math, SeqCst);
        Ok(source.into())
    }

    fn load_library(&self, metallib: &[u8]) -> Result<String> {
        ensure!(metallib.starts_with(b"MTLB"), RUNTIME, "not a metallib");
        Ok(String::from_utf8_lossy(metallib).into())
    }

    fn new_pipeline(&self, library: &String, name: &str) -> Result<(Kernel, usize)> {
        ensure!(library.contains(name), RUNTIME, "no function `{name}`");
        match name {
            "copy_bytes" => Ok((copy_bytes, MAX_THREADS)),
            "scale_kernel" => Ok((scale_kernel, MAX_THREADS)),
            _ => fail!(UNSUPPORTED, "the mock cannot run `{name}`"),
        }
    }

    fn begin(&self, queue: &Arc<Queue>) -> Result<Self::Recording> {
        Ok((Vec::new(), Submission(queue.clone(), Arc::default(), self.clone())))
    }

    unsafe fn encode(
        (steps, submission): &mut Self::Recording,
        command: &Command<'_, Self>,
    ) -> Result<()> {
        steps.push(step(command, submission));
        Ok(())
    }

    fn commit(&self, (steps, submission): Self::Recording) -> Submission {
        self.0.commits.fetch_add(1, SeqCst);
        let fails = self.0.fail_next_commit.swap(false, SeqCst);
        let outcome = if fails { Err(error!(RUNTIME, "page fault")) } else { Ok(()) };
        locked(&submission.0.0).push_back((steps, submission.clone(), outcome));
        submission
    }

    fn has_ended(submission: &Submission) -> bool {
        submission.1.get().is_some()
    }

    fn wait(submission: &Submission) -> Result<f64> {
        while !Self::has_ended(submission) {
            let (steps, Submission(_, end, mock), outcome) =
                locked(&submission.0.0).pop_front().unwrap();
            let outcome = outcome.map(|()| steps.into_iter().for_each(|step| step()));
            end.set(outcome.map(|()| mock.0.clock.fetch_add(1, SeqCst) as f64)).unwrap();
        }
        submission.1.get().unwrap().clone()
    }
}

fn step(command: &Command<'_, Mock>, submission: &Submission) -> Step {
    match *command {
        Command::Copy { from, to, bytes } => {
            assert_eq!(bytes % 4, 0, "a blit needs an aligned size");
            let (from, to) = (Binding::new(from), Binding::new(to));
            Box::new(move || to.write(0, &from.read(0, bytes)))
        }
        Command::Zero { to, bytes } => {
            assert_eq!(bytes % 4, 0, "a blit needs an aligned size");
            let to = Binding::new(to);
            Box::new(move || to.write(0, &vec![0; bytes]))
        }
        Command::Dispatch(ref dispatch) => {
            assert!(dispatch.block[0] <= MAX_THREADS && dispatch.shared_memory % 16 == 0);
            let buffers: Vec<_> = dispatch.buffers.iter().copied().map(Binding::new).collect();
            let (kernel, scalars) = (*dispatch.pipeline, dispatch.scalars.to_vec());
            let threads = dispatch.grid[0] * dispatch.block[0];
            Box::new(move || (0..threads).for_each(|i| kernel(&buffers, &scalars, i, threads)))
        }
        Command::Signal(event) => {
            assert!(event.set(submission.clone()).is_ok(), "an event is signalled once");
            Box::new(|| ())
        }
        Command::Wait(event) => {
            let signaller = event.get().unwrap().clone();
            Box::new(move || _ = Mock::wait(&signaller))
        }
    }
}
