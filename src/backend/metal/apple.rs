//! [`Driver`] over Metal.framework.
//!
//! Callers' threads have no autorelease pool, so each call that makes temporary objects opens one.

use std::ffi::c_void;
use std::ptr::NonNull;

use dispatch2::DispatchData;
use objc2::Message;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::{NSError, NSProcessInfo, NSRange, NSString};
use objc2_metal::{
    MTLBlitCommandEncoder, MTLBuffer, MTLCommandBuffer, MTLCommandBufferStatus, MTLCommandEncoder,
    MTLCommandQueue, MTLCompileOptions, MTLComputeCommandEncoder, MTLComputePipelineState,
    MTLCopyAllDevices, MTLDevice, MTLGPUFamily, MTLLanguageVersion, MTLLibrary, MTLResource,
    MTLResourceOptions, MTLSharedEvent, MTLSize,
};

use super::device::Gpu;
use super::driver::{Command, Dispatch, Driver, Storage};
use crate::base::{Error, Result, error};
use crate::device::{DeviceApi, DeviceClass, DeviceInfo};

type Id<P> = Retained<ProtocolObject<P>>;
type Buffer = ProtocolObject<dyn MTLBuffer>;

/// The value that marks an event as signalled. New ones hold zero.
const SIGNALLED: u64 = 1;

pub(crate) fn discover() -> Result<Vec<Box<dyn DeviceApi>>> {
    let open = |device: Id<dyn MTLDevice>| -> Box<dyn DeviceApi> {
        let info = describe(&device);
        Box::new(Gpu::new(Metal(device), info))
    };
    Ok(autoreleasepool(|_| MTLCopyAllDevices().to_vec().into_iter().map(open).collect()))
}

fn describe(device: &ProtocolObject<dyn MTLDevice>) -> DeviceInfo {
    let MTLSize { width, height, depth } = device.maxThreadsPerThreadgroup();
    let mut info = DeviceInfo::new(device.name().to_string());
    info.platform = "Metal".into();
    info.driver_version = NSProcessInfo::processInfo().operatingSystemVersionString().to_string();
    info.class = if device.hasUnifiedMemory() {
        DeviceClass::IntegratedGpu
    } else {
        DeviceClass::DiscreteGpu
    };
    info.total_memory = Some(device.recommendedMaxWorkingSetSize());
    info.max_threads_per_block = width;
    info.max_block = [width, height, depth];
    info.max_grid = [u32::MAX as usize; 3];
    info.max_shared_memory = device.maxThreadgroupMemoryLength();
    info.warp_size = device.supportsFamily(MTLGPUFamily::Apple1).then_some(32);
    info
}

fn failure(call: &str, cause: &NSError) -> Error {
    let (domain, code, text) = (cause.domain(), cause.code(), cause.localizedDescription());
    error!(RUNTIME, "{call} failed with {domain} {code}: {text}")
}

fn made<T>(object: Option<T>, what: &str) -> Result<T> {
    object.ok_or_else(|| error!(RUNTIME, "Metal could not create {what}"))
}

/// # Safety
/// `handle` is an `id<MTLBuffer>` that lives for `'a`.
unsafe fn buffer<'a>(handle: *mut c_void) -> &'a Buffer {
    // SAFETY: `handle` is an `id<MTLBuffer>`, which is a pointer to a `Buffer`, and lives for `'a`.
    unsafe { &*handle.cast() }
}

struct Metal(Id<dyn MTLDevice>);

struct Recording {
    commands: Id<dyn MTLCommandBuffer>,
    /// Launches in a row share one pass, which runs them in order.
    pass: Option<Id<dyn MTLComputeCommandEncoder>>,
}

// SAFETY: Metal lets one thread at a time encode, whichever that is.
unsafe impl Send for Recording {}

impl Recording {
    fn end_pass(&mut self) {
        self.pass.take().inspect(|pass| pass.endEncoding());
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // Metal aborts if an encoder is released without this.
        autoreleasepool(|_| self.end_pass());
    }
}

struct Committed(Id<dyn MTLCommandBuffer>);

// SAFETY: only encoding is limited to one thread, and that ended with the commit.
unsafe impl Send for Committed {}
// SAFETY: after the commit we only read its status and times, or wait, as any thread may at once.
unsafe impl Sync for Committed {}

// SAFETY: each method is Metal's call of the same meaning.
unsafe impl Driver for Metal {
    type Queue = Id<dyn MTLCommandQueue>;
    type Recording = Recording;
    type Submission = Committed;
    type Event = Id<dyn MTLSharedEvent>;
    type Library = Id<dyn MTLLibrary>;
    type Pipeline = Id<dyn MTLComputePipelineState>;

    fn new_buffer(&self, bytes: usize, storage: Storage) -> Option<NonNull<c_void>> {
        let options = match storage {
            Storage::Private => MTLResourceOptions::StorageModePrivate,
            Storage::Shared => MTLResourceOptions::StorageModeShared,
        };
        // Metal's validation layer aborts on a larger request.
        if bytes > self.0.maxBufferLength() {
            return None;
        }
        let buffer = autoreleasepool(|_| self.0.newBufferWithLength_options(bytes, options))?;
        NonNull::new(Retained::into_raw(buffer).cast())
    }

    unsafe fn release(&self, handle: NonNull<c_void>) {
        // SAFETY: this undoes the `into_raw` in `new_buffer`.
        autoreleasepool(|_| drop(unsafe { Retained::<Buffer>::from_raw(handle.as_ptr().cast()) }));
    }

    unsafe fn contents(&self, handle: NonNull<c_void>) -> NonNull<u8> {
        // SAFETY: `handle` is a live buffer during the call, and a shared one, so it has contents.
        autoreleasepool(|_| unsafe { buffer(handle.as_ptr()) }.contents().cast())
    }

    unsafe fn length(&self, handle: NonNull<c_void>) -> Option<usize> {
        // SAFETY: `handle` is a live buffer, and the reference ends with this call.
        let buffer = unsafe { buffer(handle.as_ptr()) };
        (buffer.device().registryID() == self.0.registryID()).then(|| buffer.length())
    }

    fn allocated_bytes(&self) -> u64 {
        self.0.currentAllocatedSize() as u64
    }

    fn new_queue(&self) -> Result<Self::Queue> {
        // On a shared queue each operation is a command buffer, and the default of 64 would block.
        let queue = autoreleasepool(|_| self.0.newCommandQueueWithMaxCommandBufferCount(4096));
        made(queue, "a command queue")
    }

    unsafe fn retain_queue(&self, queue: NonNull<c_void>) -> Option<Self::Queue> {
        // SAFETY: `queue` is a live `id<MTLCommandQueue>`, borrowed only until it is retained.
        let queue = unsafe { queue.cast::<ProtocolObject<dyn MTLCommandQueue>>().as_ref() };
        (queue.device().registryID() == self.0.registryID()).then(|| queue.retain())
    }

    fn queue_handle(queue: &Self::Queue) -> *mut c_void {
        Retained::as_ptr(queue).cast_mut().cast()
    }

    fn new_event(&self) -> Result<Self::Event> {
        made(autoreleasepool(|_| self.0.newSharedEvent()), "a shared event")
    }

    fn compile(&self, source: &str, fast_math: bool) -> Result<Self::Library> {
        autoreleasepool(|_| {
            // Left alone, the language version follows the SDK that the program was linked with.
            let options = MTLCompileOptions::new();
            if self.0.supportsFamily(MTLGPUFamily::Metal4) {
                options.setLanguageVersion(MTLLanguageVersion::Version4_0);
            } else if options.languageVersion() < MTLLanguageVersion::Version2_3 {
                options.setLanguageVersion(MTLLanguageVersion::Version2_3);
            }
            #[allow(deprecated, reason = "its replacement needs macOS 15")]
            options.setFastMathEnabled(fast_math);
            self.0
                .newLibraryWithSource_options_error(&NSString::from_str(source), Some(&options))
                .map_err(|cause| failure("newLibraryWithSource", &cause))
        })
    }

    fn load_library(&self, metallib: &[u8]) -> Result<Self::Library> {
        autoreleasepool(|_| {
            self.0
                .newLibraryWithData_error(&DispatchData::from_bytes(metallib))
                .map_err(|cause| failure("newLibraryWithData", &cause))
        })
    }

    fn new_pipeline(&self, library: &Self::Library, name: &str) -> Result<(Self::Pipeline, usize)> {
        autoreleasepool(|_| {
            let function = library
                .newFunctionWithName(&NSString::from_str(name))
                .ok_or_else(|| error!(RUNTIME, "the Metal library has no function `{name}`"))?;
            let pipeline = self
                .0
                .newComputePipelineStateWithFunction_error(&function)
                .map_err(|cause| failure("newComputePipelineStateWithFunction", &cause))?;
            let max_threads = pipeline.maxTotalThreadsPerThreadgroup();
            Ok((pipeline, max_threads))
        })
    }

    fn begin(&self, queue: &Self::Queue) -> Result<Recording> {
        let commands = made(autoreleasepool(|_| queue.commandBuffer()), "a command buffer")?;
        Ok(Recording { commands, pass: None })
    }

    unsafe fn encode(recording: &mut Recording, command: &Command<'_, Self>) -> Result<()> {
        // SAFETY: the caller vouches for the command's buffers and ranges.
        autoreleasepool(|_| unsafe { encode(recording, command) })
    }

    fn commit(&self, mut recording: Recording) -> Committed {
        autoreleasepool(|_| {
            recording.end_pass();
            recording.commands.commit();
            Committed(recording.commands.clone())
        })
    }

    fn has_ended(Committed(commands): &Committed) -> bool {
        matches!(
            commands.status(),
            MTLCommandBufferStatus::Completed | MTLCommandBufferStatus::Error
        )
    }

    fn wait(Committed(commands): &Committed) -> Result<f64> {
        autoreleasepool(|_| {
            commands.waitUntilCompleted();
            match commands.error() {
                Some(cause) => Err(failure("a command buffer", &cause)),
                None => Ok(commands.GPUEndTime()),
            }
        })
    }
}

/// # Safety
/// The command's buffers are live, and it stays within them.
unsafe fn encode(recording: &mut Recording, command: &Command<'_, Metal>) -> Result<()> {
    if !matches!(command, Command::Dispatch(_)) {
        recording.end_pass();
    }
    let target = &recording.commands;
    let blit = || made(target.blitCommandEncoder(), "a blit encoder");
    match *command {
        Command::Copy { from, to, bytes } => {
            let encoder = blit()?;
            // SAFETY: both handles are live buffers, and each has `bytes` after its offset.
            unsafe {
                encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size(
                    buffer(from.handle),
                    from.offset,
                    buffer(to.handle),
                    to.offset,
                    bytes,
                );
            }
            encoder.endEncoding();
        }
        Command::Zero { to, bytes } => {
            let encoder = blit()?;
            // SAFETY: `to.handle` is a live buffer, which the command buffer retains from here on.
            encoder.fillBuffer_range_value(
                unsafe { buffer(to.handle) },
                NSRange::new(to.offset, bytes),
                0,
            );
            encoder.endEncoding();
        }
        // SAFETY: the dispatch is this command, so its buffers are live and it stays within them.
        Command::Dispatch(ref dispatch) => unsafe { encode_dispatch(recording, dispatch) }?,
        Command::Signal(event) => {
            target.encodeSignalEvent_value(ProtocolObject::from_ref(&**event), SIGNALLED)
        }
        Command::Wait(event) => {
            target.encodeWaitForEvent_value(ProtocolObject::from_ref(&**event), SIGNALLED)
        }
    }
    Ok(())
}

/// # Safety
/// Each handle is null or a live buffer, and the kernel stays within the buffers.
unsafe fn encode_dispatch(recording: &mut Recording, dispatch: &Dispatch<'_, Metal>) -> Result<()> {
    let Dispatch { pipeline, buffers, scalars, grid, block, shared_memory } = *dispatch;
    let open = recording.pass.take().or_else(|| recording.commands.computeCommandEncoder());
    let encoder = recording.pass.insert(made(open, "a compute encoder")?);
    encoder.setComputePipelineState(pipeline);
    // SAFETY: each handle is a live buffer that the kernel stays within, or null, which binds
    // nothing. `setBytes` gets the size of `scalars`, and copies them before it returns.
    unsafe {
        for (index, address) in buffers.iter().enumerate() {
            encoder.setBuffer_offset_atIndex(
                address.handle.cast::<Buffer>().as_ref(),
                address.offset,
                index,
            );
        }
        if !scalars.is_empty() {
            encoder.setBytes_length_atIndex(
                NonNull::from(scalars).cast(),
                size_of_val(scalars),
                buffers.len(),
            );
        }
        if shared_memory > 0 {
            encoder.setThreadgroupMemoryLength_atIndex(shared_memory, 0);
        }
    }
    let size = |[width, height, depth]: [usize; 3]| MTLSize { width, height, depth };
    encoder.dispatchThreadgroups_threadsPerThreadgroup(size(grid), size(block));
    Ok(())
}
