//! An application's own OpenCL code, which knows nothing of packrt.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

pub type Handle = *mut c_void;

pub static LOADER: LazyLock<libloading::Library> =
    // SAFETY: this is the system's loader.
    LazyLock::new(|| unsafe { libloading::Library::new("libOpenCL.so.1") }.unwrap());

/// Calls a function of the loader, whose parameters have the types of the arguments given.
macro_rules! cl {
    ($name:ident($($arg:expr => $type:ty),*) -> $result:ty) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $result;
        // SAFETY: each use gives the specification's signature, and live objects.
        unsafe { LOADER.get::<Function>(stringify!($name)).unwrap()($($arg),*) }
    }};
}

const NONE: Handle = null_mut();

/// A context on the first device. Nothing is released unless a test asks.
pub struct Application {
    platform: Handle,
    pub device: Handle,
    pub context: Handle,
}

impl Application {
    pub fn new() -> Self {
        // Not every loader's first call may race with another's.
        packrt::Device::opencl(0).info().unwrap();
        let (mut platform, mut device) = (NONE, NONE);
        assert_eq!(
            cl!(clGetPlatformIDs(1 => u32, &mut platform => *mut Handle, NONE => Handle) -> i32),
            0
        );
        cl!(clGetDeviceIDs(platform => Handle, 0xFFFF_FFFF => u64, 1 => u32, &mut device => *mut Handle,
            NONE => Handle) -> i32);
        let context = cl!(clCreateContext(NONE => Handle, 1 => u32, &device => *const Handle,
            NONE => Handle, NONE => Handle, NONE => Handle) -> Handle);
        assert!(!context.is_null());
        Self { platform, device, context }
    }

    pub fn queue(&self, properties: u64) -> Handle {
        cl!(clCreateCommandQueue(self.context => Handle, self.device => Handle, properties => u64,
            NONE => Handle) -> Handle)
    }

    pub fn buffer(&self, bytes: usize) -> Handle {
        cl!(clCreateBuffer(self.context => Handle, 1 => u64, bytes => usize, NONE => Handle,
            NONE => Handle) -> Handle)
    }

    pub fn svm(&self, bytes: usize) -> Handle {
        cl!(clSVMAlloc(self.context => Handle, 1 => u64, bytes => usize, 128 => u32) -> Handle)
    }

    /// Memory that the host can read and write too.
    pub fn usm(&self, bytes: usize) -> Handle {
        type Allocate = unsafe extern "C" fn(Handle, Handle, Handle, usize, u32, Handle) -> Handle;
        let allocate = cl!(clGetExtensionFunctionAddressForPlatform(self.platform => Handle,
            c"clSharedMemAllocINTEL".as_ptr() => *const c_char) -> Option<Allocate>);
        // SAFETY: the context and the device are live.
        unsafe { allocate.unwrap()(self.context, self.device, NONE, bytes, 128, NONE) }
    }

    /// An event that holds up a queue until it is [`fire`]d.
    pub fn block(&self, queue: Handle) -> Handle {
        let event = cl!(clCreateUserEvent(self.context => Handle, NONE => Handle) -> Handle);
        let status = cl!(clEnqueueBarrierWithWaitList(queue => Handle, 1 => u32,
            &event => *const Handle, NONE => Handle) -> i32);
        assert_eq!(status, 0);
        event
    }
}

pub fn fire(event: Handle) {
    assert_eq!(cl!(clSetUserEventStatus(event => Handle, 0 => i32) -> i32), 0);
}

pub fn sub_buffer(parent: Handle, origin: usize, bytes: usize) -> Handle {
    cl!(clCreateSubBuffer(parent => Handle, 0 => u64, 0x1220 => u32,
        [origin, bytes].as_ptr() => *const usize, NONE => Handle) -> Handle)
}

/// Does not wait.
pub fn write(queue: Handle, buffer: Handle, values: &'static [f32]) {
    let status = cl!(clEnqueueWriteBuffer(queue => Handle, buffer => Handle, 0 => u32, 0 => usize,
        size_of_val(values) => usize, values.as_ptr() => *const f32, 0 => u32,
        null() => *const Handle, NONE => Handle) -> i32);
    assert_eq!(status, 0);
}

pub fn read<const N: usize>(queue: Handle, buffer: Handle, offset: usize) -> [f32; N] {
    let mut values = [0.0; N];
    let status = cl!(clEnqueueReadBuffer(queue => Handle, buffer => Handle, 1 => u32, offset => usize,
        N * 4 => usize, values.as_mut_ptr() => *mut f32, 0 => u32, null() => *const Handle,
        NONE => Handle) -> i32);
    assert_eq!(status, 0);
    values
}

pub fn references(buffer: Handle) -> u32 {
    let mut count = 0;
    cl!(clGetMemObjectInfo(buffer => Handle, 0x1105 => u32, 4 => usize, &mut count => *mut u32,
        NONE => Handle) -> i32);
    count
}

pub fn release_queue(queue: Handle) {
    assert_eq!(cl!(clReleaseCommandQueue(queue => Handle) -> i32), 0);
}
