//! Tensors that a function makes, to return them.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use packrt::dlpack_rs::ffi::{
    DLDataType, DLDevice, DLManagedTensorVersioned, DLPackVersion, DLTensor,
};
use packrt::{DataType, Device, Error, ErrorKind, Result};

use crate::host::{self, Owned, tag};
use crate::output::sealed::Output;
use crate::parameter::schemas;
use crate::tensor::{Number, TensorMut, TensorRef};

/// What TVM's generated kernels assume of their arguments.
const ALIGNMENT: usize = 64;

/// A new tensor, which is the host's once it is returned.
#[derive(Debug)]
pub struct Tensor(Owned);

/// A tensor in this library's memory. tvm-ffi has no allocator unless a framework lends it one.
#[repr(C)]
struct Allocation {
    managed: DLManagedTensorVersioned,
    layout: Layout,
    /// The shape and the strides.
    _axes: Vec<i64>,
}

/// # Safety
/// `managed` starts a boxed [`Allocation`] that is not used again.
unsafe extern "C" fn release(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: the data was allocated with the layout that is kept beside it.
    unsafe {
        let allocation = Box::from_raw(managed.cast::<Allocation>());
        alloc::dealloc(allocation.managed.dl_tensor.data.cast(), allocation.layout);
    }
}

impl Tensor {
    /// A contiguous tensor. On the CPU it is full of zeros.
    ///
    /// On any other device it is uninitialised, and comes from the host's allocator. That is
    /// PyTorch's own if the call has a PyTorch tensor.
    ///
    /// # Errors
    /// If there is not enough memory, or the host has no allocator for the device.
    pub fn new(shape: &[usize], dtype: DataType, device: Device) -> Result<Self> {
        let too_large = || {
            Error::new(
                ErrorKind::OUT_OF_MEMORY,
                format!("no room for a tensor of {dtype}{shape:?}"),
            )
        };
        let item = (usize::from(dtype.bits()) * usize::from(dtype.lanes())).div_ceil(8).max(1);
        let most = shape.iter().try_fold(item, |bytes, extent| bytes.checked_mul(*extent.max(&1)));
        let most = most.filter(|bytes| isize::try_from(*bytes).is_ok()).ok_or_else(too_large)?;
        let (rank, bytes) = (shape.len(), if shape.contains(&0) { 1 } else { most });

        let strides = (1..=rank).map(|axis| shape[axis..].iter().product());
        let mut axes: Vec<_> =
            shape.iter().copied().chain(strides).map(|count: usize| count as i64).collect();
        let mut raw = DLTensor {
            data: ptr::null_mut(),
            device: DLDevice {
                device_type: device.kind().code() as _,
                device_id: device.index() as i32,
            },
            ndim: rank as i32,
            dtype: DLDataType { code: dtype.code(), bits: dtype.bits(), lanes: dtype.lanes() },
            shape: axes.as_mut_ptr(),
            strides: axes.as_mut_ptr().wrapping_add(rank),
            byte_offset: 0,
        };
        let mut object = ptr::null_mut();
        if device != Device::CPU {
            // SAFETY: the host only reads the description, whose axes outlive the call.
            host::check(unsafe { host::TVMFFIEnvTensorAlloc(&mut raw, &mut object) })?;
        } else {
            let layout = Layout::from_size_align(bytes, ALIGNMENT).map_err(|_| too_large())?;
            // SAFETY: the layout has at least one byte.
            raw.data = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
                .ok_or_else(too_large)?
                .as_ptr()
                .cast();
            let managed = DLManagedTensorVersioned {
                version: DLPackVersion { major: 1, minor: 1 },
                manager_ctx: ptr::null_mut(),
                deleter: Some(release),
                flags: 0,
                dl_tensor: raw,
            };
            let managed =
                Box::into_raw(Box::new(Allocation { managed, layout, _axes: axes })).cast();
            // SAFETY: the allocation holds all that the description points to. It becomes the host's
            // only if the host accepts it.
            unsafe {
                host::check(host::TVMFFITensorFromDLPackVersioned(managed, 0, 0, &mut object))
                    .inspect_err(|_| release(managed))?;
            }
        }
        // SAFETY: either call has left a reference to a new tensor.
        let tensor = Self(unsafe { Owned::object(tag::TENSOR, object) });
        if device != Device::CPU {
            let bytes = tensor.view().sliceable_bytes();
            if !bytes.is_empty() {
                // SAFETY: these are the new tensor's own bytes, which a slice could otherwise read unset.
                unsafe { tensor.view().data().cast::<u8>().write_bytes(0, bytes.len()) };
            }
        }
        Ok(tensor)
    }

    /// A view to read, and to ask for the address on a GPU.
    pub fn view(&self) -> TensorRef<'_> {
        // SAFETY: a tensor object starts with its description, and only `&mut self` writes to it.
        unsafe { TensorRef::new(&*self.0.as_any().fields()) }
    }

    /// The elements, to fill.
    ///
    /// # Errors
    /// If they are not `T`s, or not in the CPU's own memory.
    pub fn as_mut_slice<T: Number>(&mut self) -> Result<&mut [T]> {
        // SAFETY: nothing else has seen the tensor, and `self` is borrowed mutably.
        unsafe { TensorMut::new(self.view()) }.into_slice()
    }
}

schemas!("ffi.Tensor": Tensor;);

impl Output for Tensor {
    fn into_owned(self) -> Result<Owned> {
        Ok(self.0)
    }
}
