//! The few things that the back end asks of Metal.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::base::Result;
use crate::device::Address;

/// Where a buffer's bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Storage {
    /// Only the GPU can reach them.
    Private,
    /// The host can too.
    Shared,
}

/// One pass of a command buffer, or one step between passes. Handles are `id<MTLBuffer>`.
pub(super) enum Command<'a, D: Driver> {
    /// Offsets and size are multiples of four.
    Copy {
        from: Address,
        to: Address,
        bytes: usize,
    },
    /// Offset and size are multiples of four.
    Zero {
        to: Address,
        bytes: usize,
    },
    Dispatch(Dispatch<'a, D>),
    /// Sets a new event once the earlier commands have run.
    Signal(&'a D::Event),
    Wait(&'a D::Event),
}

pub(super) struct Dispatch<'a, D: Driver> {
    pub(super) pipeline: &'a D::Pipeline,
    /// Bound from index 0. A null handle leaves its index empty.
    pub(super) buffers: &'a [Address],
    /// Bound at the next index, unless there are none.
    pub(super) scalars: &'a [u64],
    pub(super) grid: [usize; 3],
    pub(super) block: [usize; 3],
    /// Bytes of threadgroup memory at index 0: a multiple of 16.
    pub(super) shared_memory: usize,
}

/// An `MTLDevice`.
///
/// # Safety
/// Every method does what it says, and buffers are distinct.
pub(super) unsafe trait Driver: Send + Sync + Sized + 'static {
    type Queue: Send + Sync;
    /// A command buffer that is being filled.
    type Recording: Send;
    /// A command buffer that has been committed.
    type Submission: Send + Sync;
    /// A shared event that is signalled once.
    type Event: Send + Sync;
    type Library: Send + Sync;
    type Pipeline: Send + Sync;

    /// A retained buffer, or `None` if there is no room for it.
    fn new_buffer(&self, bytes: usize, storage: Storage) -> Option<NonNull<c_void>>;

    /// # Safety
    /// `buffer` came from `new_buffer`, and is not used again.
    unsafe fn release(&self, buffer: NonNull<c_void>);

    /// # Safety
    /// `buffer` is live and shared.
    unsafe fn contents(&self, buffer: NonNull<c_void>) -> NonNull<u8>;

    /// A buffer's size, or `None` if it belongs to another device.
    ///
    /// # Safety
    /// `buffer` is live.
    unsafe fn length(&self, buffer: NonNull<c_void>) -> Option<usize>;

    fn allocated_bytes(&self) -> u64;

    fn new_queue(&self) -> Result<Self::Queue>;

    /// Retains the application's queue, or gives `None` if it belongs to another device.
    ///
    /// # Safety
    /// `queue` is a live `id<MTLCommandQueue>`.
    unsafe fn retain_queue(&self, queue: NonNull<c_void>) -> Option<Self::Queue>;

    fn queue_handle(queue: &Self::Queue) -> *mut c_void;

    fn new_event(&self) -> Result<Self::Event>;

    fn compile(&self, source: &str, fast_math: bool) -> Result<Self::Library>;

    fn load_library(&self, metallib: &[u8]) -> Result<Self::Library>;

    /// A function's pipeline, and the most threads that a group of it may have.
    fn new_pipeline(&self, library: &Self::Library, name: &str) -> Result<(Self::Pipeline, usize)>;

    fn begin(&self, queue: &Self::Queue) -> Result<Self::Recording>;

    /// Adds a command after those already there. The command buffer retains what it uses.
    ///
    /// # Safety
    /// The buffers are live, and the command stays within them.
    unsafe fn encode(recording: &mut Self::Recording, command: &Command<'_, Self>) -> Result<()>;

    fn commit(&self, recording: Self::Recording) -> Self::Submission;

    /// Whether the GPU is done with the commands, successfully or not.
    fn has_ended(submission: &Self::Submission) -> bool;

    /// Blocks until the commands have ended, and gives the GPU's clock at that point, in seconds.
    fn wait(submission: &Self::Submission) -> Result<f64>;
}
