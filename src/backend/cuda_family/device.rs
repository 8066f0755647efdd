use std::any::Any;
use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::program::{Kernel, LoadedProgram};
use super::stream::Stream;
use super::{Failure, Handle, Vendor, count, sys, text_in};
use crate::backend::own;
use crate::base::{Result, error};
use crate::device::cuda_like::{CudaLike, PER_THREAD_STREAM};
use crate::device::{
    DeviceApi, DeviceClass, DeviceInfo, KernelApi, MemoryKind, Program, ProgramApi, StreamApi,
};

/// A vendor's numbers for the attributes that both drivers report.
pub(in crate::backend) struct Attributes {
    pub max_threads_per_block: c_int,
    pub max_block: [c_int; 3],
    pub max_grid: [c_int; 3],
    pub max_shared_memory: c_int,
    pub registers_per_block: c_int,
    pub warp_size: c_int,
    pub multiprocessors: c_int,
    pub clock_rate: c_int,
    pub l2_cache: c_int,
    pub integrated: c_int,
}

impl sys::Driver {
    pub(in crate::backend) fn attribute(&self, device: c_int, attribute: c_int) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the driver checks both numbers, and writes one integer.
        unsafe { self.device_attribute(&mut value, attribute, device) }?;
        Ok(count(value))
    }

    /// `[parameters, extra]` are the driver's two ways to take a kernel's arguments.
    ///
    /// # Safety
    /// The function and the stream are the current device's, and the rest suits the function.
    #[inline(always)]
    pub(in crate::backend) unsafe fn launch_grid(
        &self,
        function: *mut c_void,
        [[gx, gy, gz], [bx, by, bz]]: [[u32; 3]; 2],
        shared: u32,
        stream: *mut c_void,
        [parameters, extra]: [*mut *mut c_void; 2],
    ) -> Result<(), Failure> {
        // SAFETY: it has this function's contract.
        unsafe { self.launch(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra) }
    }
}

/// Starts the driver, and gives each device's handle and description. It creates no context.
pub(in crate::backend) fn identify(
    calls: &sys::Driver,
    numbers: &Attributes,
) -> Result<Vec<(c_int, DeviceInfo)>> {
    let mut devices = 0;
    // SAFETY: zero is the only valid flag, and the count is written to a local.
    unsafe {
        calls.init(0)?;
        calls.device_count(&mut devices)?;
    }
    (0..devices).map(|ordinal| describe(calls, numbers, ordinal)).collect()
}

fn describe(
    calls: &sys::Driver,
    numbers: &Attributes,
    ordinal: c_int,
) -> Result<(c_int, DeviceInfo)> {
    const NAME_LEN: c_int = 256;
    let (mut device, mut name, mut memory) = (0, [0u8; NAME_LEN as usize], 0);
    // SAFETY: each result is written to a local of its size.
    unsafe {
        calls.device(&mut device, ordinal)?;
        calls.device_name(name.as_mut_ptr().cast(), NAME_LEN, device)?;
        calls.device_memory(&mut memory, device)?;
    }
    let required = |number| calls.attribute(device, number);
    let optional = |number| required(number).ok().filter(|value| *value > 0);
    // HIP reports a grid limit of 2^32 - 1 as -1.
    let limit = |number| required(number).map(|n| if n == 0 { u32::MAX as usize } else { n });
    let axes = |[x, y, z]: [c_int; 3]| -> Result<_> { Ok([limit(x)?, limit(y)?, limit(z)?]) };

    let mut info = DeviceInfo::new(text_in(&name));
    info.class = match optional(numbers.integrated) {
        Some(_) => DeviceClass::IntegratedGpu,
        None => DeviceClass::DiscreteGpu,
    };
    info.memory_kinds.push(MemoryKind::Pinned);
    info.total_memory = Some(memory as u64);
    info.max_threads_per_block = required(numbers.max_threads_per_block)?;
    info.max_block = axes(numbers.max_block)?;
    info.max_grid = axes(numbers.max_grid)?;
    info.max_shared_memory = required(numbers.max_shared_memory)?;
    info.registers_per_block = optional(numbers.registers_per_block);
    info.warp_size = optional(numbers.warp_size);
    info.multiprocessors = optional(numbers.multiprocessors);
    info.clock_rate_khz = optional(numbers.clock_rate).map(|rate| rate as u64);
    info.l2_cache = optional(numbers.l2_cache).map(|bytes| bytes as u64);
    Ok((device, info))
}

/// A CUDA or HIP device. Like every device, it lasts as long as the process.
pub(in crate::backend) struct Gpu<V: Vendor>(pub &'static V);

impl<V: Vendor> Gpu<V> {
    pub fn boxed(device: V) -> Box<dyn DeviceApi> {
        Box::new(Self(Box::leak(Box::new(device))))
    }

    pub fn cuda_like(api: &dyn DeviceApi) -> Option<&'static dyn CudaLike> {
        let Self(device) = (api as &dyn Any).downcast_ref()?;
        Some(*device)
    }
}

// SAFETY: each method is the driver's function of the same meaning, and both drivers align
// allocations to at least 256 bytes.
unsafe impl<V: Vendor> DeviceApi for Gpu<V> {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn allocate(&self, bytes: usize, kind: MemoryKind) -> Result<NonNull<c_void>> {
        let (mut address, pinned) = (null_mut(), kind == MemoryKind::Pinned);
        // SAFETY: the address is written to a local.
        self.0.beside_captures(|calls| unsafe {
            match pinned {
                true => calls.allocate_pinned(&mut address, bytes, sys::PINNED_FOR_ALL_DEVICES),
                false => calls.allocate(&mut address, bytes),
            }
        })?;
        let address = NonNull::new(address)
            .ok_or_else(|| error!(OUT_OF_MEMORY, "the driver returned a null address"))?;
        if pinned {
            // SAFETY: this is new host memory of that size.
            unsafe { address.cast::<u8>().write_bytes(0, bytes) };
        }
        Ok(address)
    }

    unsafe fn free(&self, handle: NonNull<c_void>, _: usize, kind: MemoryKind) -> Result<()> {
        // SAFETY: `handle` has no user left, and `kind` says which allocator it came from.
        self.0.beside_captures(|calls| unsafe {
            match kind {
                MemoryKind::Pinned => calls.free_pinned(handle.as_ptr()),
                _ => calls.free(handle.as_ptr()),
            }
        })
    }

    fn create_stream(&self) -> Result<Box<dyn StreamApi>> {
        Ok(Box::new(Stream::create(self.0)?))
    }

    /// The null stream, which is also where TVM and PyTorch put work by default.
    fn default_stream(&self) -> Result<Box<dyn StreamApi>> {
        // SAFETY: the null stream always exists.
        unsafe { self.adopt_stream(null_mut()) }
    }

    unsafe fn adopt_stream(&self, native: *mut c_void) -> Result<Box<dyn StreamApi>> {
        // SAFETY: `native` is this device's, and the application keeps it while the result lives.
        Ok(Box::new(unsafe { Stream::adopt(self.0, Handle(native)) }))
    }

    unsafe fn load_program(
        &self,
        program: &Program,
        binary: Option<&[u8]>,
    ) -> Result<Box<dyn ProgramApi>> {
        // SAFETY: whoever calls `load_program` vouches for the code and for its cached `binary`.
        Ok(Box::new(unsafe { LoadedProgram::new(self.0, program, binary) }?))
    }

    fn available_memory(&self) -> Option<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both results are written to locals.
        self.0.with(|calls| unsafe { calls.memory_info(&mut free, &mut total) }).ok()?;
        Some(free as u64)
    }
}

impl<V: Vendor> CudaLike for V {
    fn enter(&self) -> Result<Option<c_int>> {
        Vendor::enter(self)
    }

    fn leave(&self, previous: c_int) -> Result<()> {
        Vendor::leave(self, previous)
    }

    fn select(&self) -> Result<()> {
        Vendor::select(self)
    }

    unsafe fn launch(
        &self,
        kernel: &dyn KernelApi,
        &[gx, gy, gz, bx, by, bz]: &[u32; 6],
        arguments: &[*const c_void],
        stream: *mut c_void,
    ) -> Result<()> {
        let (function, sizes) =
            (own::<Kernel<V>>(kernel)?.function.0, [[gx, gy, gz], [bx, by, bz]]);
        let arguments = [arguments.as_ptr().cast_mut().cast(), null_mut()];
        // SAFETY: the launch suits `function`, and the driver only reads the list and its values.
        self.launching(|| unsafe {
            Ok(self.calls().launch_grid(function, sizes, 0, stream, arguments)?)
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes nothing but the current device.
        self.with(|calls| unsafe { calls.synchronize_device() })
    }

    unsafe fn is_capturing(&self, stream: *mut c_void) -> bool {
        let (Some(calls), mut status) = (&self.captures().status, sys::NOT_CAPTURING) else {
            return false;
        };
        // SAFETY: the stream is live, and the status is written to a local.
        let mut ask = || unsafe { calls.status(stream, &mut status) }.map_err(crate::Error::from);
        // Any other stream knows its own device. A failure is sticky, so the next wait reports it.
        let _ = if stream.addr() == PER_THREAD_STREAM { self.with(|_| ask()) } else { ask() };
        status != sys::NOT_CAPTURING
    }

    unsafe fn capture_id(&self, stream: *mut c_void) -> Option<u64> {
        // SAFETY: the stream is live.
        unsafe { capture_of(self, stream) }.map(|(id, _)| id)
    }

    unsafe fn tie_to_graph(&self, stream: *mut c_void, token: Arc<()>) -> Result<()> {
        unsafe extern "C" fn destroy(token: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer that `into_raw` gave below.
            drop(unsafe { Arc::from_raw(token.cast::<()>()) });
        }
        let Some(calls) = &self.captures().user_objects else {
            let DeviceInfo { platform, platform_version, .. } = Vendor::info(self);
            return Err(error!(
                UNSUPPORTED,
                "allocating while a graph is captured: expected CUDA 11.3, ROCm 6.4 or later, \
                 which give the memory back when the graph is gone, got {platform} {platform_version}"
            ));
        };
        // SAFETY: the stream is live.
        let (_, Handle(graph)) = unsafe { capture_of(self, stream) }.ok_or_else(|| {
            error!(RUNTIME, "allocating while a graph is captured: the capture has been spoilt")
        })?;
        let (own, mut object) = (Arc::into_raw(token).cast_mut().cast(), null_mut());
        // SAFETY: the graph is live until the capture ends, and takes the object's one reference.
        // `destroy` makes no call of the driver.
        self.with(|_| unsafe {
            calls.create(&mut object, own, destroy, 1, sys::OBJECT_UNSYNCHRONIZED)?;
            calls.give_to_graph(graph, object, 1, sys::MOVE_OBJECT)
        })
    }
}

/// The number and the graph of the stream's capture.
///
/// # Safety
/// `stream` is a live stream of `device`.
unsafe fn capture_of(device: &impl Vendor, stream: *mut c_void) -> Option<(u64, Handle)> {
    let calls = device.captures().info.as_ref()?;
    let (mut status, mut id, mut graph) = (sys::NOT_CAPTURING, 0, null_mut());
    // SAFETY: the stream is live, and each result is written to a local or not asked for.
    let ask = |_: &_| unsafe {
        calls.describe(stream, &mut status, &mut id, &mut graph, null_mut(), null_mut())
    };
    device.with(ask).ok()?;
    (status == sys::CAPTURING).then_some((id, Handle(graph)))
}
