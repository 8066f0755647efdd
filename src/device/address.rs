use std::ffi::c_void;

use crate::base::Device;

/// A position in a device's memory: an allocation's handle and a byte offset from its start.
///
/// On OpenCL, Vulkan and Metal the handle is opaque. On every other kind of device it is an
/// address, which may be anywhere inside an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// From [`DeviceApi::allocate`](super::DeviceApi::allocate), or imported.
    pub handle: *mut c_void,
    /// In bytes.
    pub offset: usize,
}

// SAFETY: the handle is only followed by unsafe code, which answers for it.
unsafe impl Send for Address {}
// SAFETY: a shared `Address` offers only copies of itself and arithmetic on them.
unsafe impl Sync for Address {}

impl Address {
    /// The sum of handle and offset, for devices whose handles are addresses.
    #[inline]
    pub fn pointer(self) -> *mut u8 {
        self.handle.cast::<u8>().wrapping_add(self.offset)
    }

    /// Where a tensor's or a kernel argument's `data` leads.
    ///
    /// # Safety
    /// If the device uses descriptors, `data` is null or points to a live one.
    #[inline]
    pub(crate) unsafe fn of(device: Device, data: *mut c_void) -> Self {
        if device.uses_descriptors() && !data.is_null() {
            // SAFETY: on such a device the caller's `data`, not null here, is a live `Descriptor`.
            unsafe { (*data.cast::<Descriptor>()).address }
        } else {
            Self { handle: data, offset: 0 }
        }
    }

    /// Wraps round, so that negative strides can step backwards.
    #[inline]
    pub(crate) fn advance(self, bytes: usize) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }
}

/// What `data` points to where buffers have no address. Host code assumes its alignment.
#[repr(C, align(64))]
pub(crate) struct Descriptor {
    pub(crate) address: Address,
    /// The bytes that a kernel is given. Host code passes on nothing else of a tensor.
    pub(crate) len: usize,
}

impl Descriptor {
    /// The length behind a tensor's or a kernel argument's `data`.
    ///
    /// # Safety
    /// `data` is null or points to a live descriptor.
    #[inline]
    pub(crate) unsafe fn len_at(data: *mut c_void) -> usize {
        // SAFETY: `as_ref` takes the null case, and otherwise the descriptor is live.
        unsafe { data.cast::<Self>().as_ref() }.map_or(0, |descriptor| descriptor.len)
    }
}
