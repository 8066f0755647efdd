//! The double's own functions, which play the application and inspect the driver.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;

pub const OUT_OF_MEMORY: c_int = 2;
pub const ILLEGAL_ADDRESS: c_int = 700;

static DOUBLE: LazyLock<Library> =
    // SAFETY: the test group has just built it.
    LazyLock::new(|| unsafe { Library::new(crate::variable("DOUBLE_LIBRARY")) }.unwrap());

macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        // SAFETY: each use repeats the signature in `driver/`, and passes valid pointers.
        unsafe { DOUBLE.get::<Function>(stringify!($name)).unwrap()($($argument),*) }
    }};
}

#[derive(Debug, PartialEq, Default)]
#[repr(C)]
pub struct Launch {
    pub stream: usize,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub cluster: [u32; 3],
    pub preferred_cluster: [u32; 3],
    pub shared_memory: u32,
    pub cooperative: u32,
    pub programmatic: u32,
}

pub fn last_launch() -> Launch {
    let mut launch = Launch::default();
    call!(double_last_launch(&mut launch => *mut Launch));
    launch
}

/// Allocations, streams, events and modules.
pub fn live() -> [c_int; 4] {
    let mut counts = [0; 4];
    call!(double_live(counts.as_mut_ptr() => *mut c_int));
    counts
}

/// The next call whose name contains `call` returns `status`.
pub fn fail(call: &CStr, status: c_int) {
    call!(double_fail(call.as_ptr() => *const c_char, status => c_int));
}

pub fn fault_next_kernel(status: c_int) {
    call!(double_fault_next_kernel(status => c_int));
}

pub fn select_device(device: c_int) {
    call!(double_select_device(device => c_int));
}

/// -1 if there is none.
pub fn current_device() -> c_int {
    call!(double_current_device())
}

pub fn allocate(bytes: usize, device: c_int) -> *mut c_void {
    let mut address = null_mut();
    call!(double_allocate(&mut address => *mut *mut c_void, bytes => usize, device => c_int));
    address
}

pub fn create_stream(device: c_int) -> *mut c_void {
    let mut stream = null_mut();
    call!(double_create_stream(&mut stream => *mut *mut c_void, device => c_int));
    stream
}
