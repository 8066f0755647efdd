//! The host's tensors, lent for one call.

use std::ffi::c_void;
use std::ops::Range;
use std::{fmt, slice};

use bytemuck::Pod;
use packrt::dlpack_rs::ffi::DLTensor;
use packrt::{DataType, Device, DeviceKind, Element, Error, ErrorKind, Result};

/// The element types that a slice can have: all but `bool`, of which not every byte is a value.
pub trait Number: Element + Pod {}

impl<T: Element + Pod> Number for T {}

/// A tensor to read, on any device. It is the caller's own memory.
#[derive(Clone, Copy)]
pub struct TensorRef<'a> {
    raw: &'a DLTensor,
    /// How many elements there are, if they lie in order in the host's memory.
    dense_len: Option<usize>,
}

impl<'a> TensorRef<'a> {
    /// # Safety
    /// `raw` describes memory that lives for `'a`, and that nothing writes while a slice of it does.
    #[inline]
    pub(crate) unsafe fn new(raw: &'a DLTensor) -> Self {
        let mut tensor = Self { raw, dense_len: None };
        tensor.dense_len = tensor.contiguous_len().filter(|_| tensor.device().is_host());
        tensor
    }

    #[inline]
    fn contiguous_len(&self) -> Option<usize> {
        let (shape, mut len, mut in_order) = (self.shape(), 1_usize, true);
        for axis in (0..shape.len()).rev() {
            in_order &= self.strides().is_none_or(|strides| strides[axis] as usize == len)
                || shape[axis] == 1;
            len = len.wrapping_mul(shape[axis]);
        }
        (in_order || len == 0).then_some(len)
    }

    /// # Safety
    /// `first` is the tensor's shape or its strides, and `T` an integer of 64 bits.
    #[inline]
    unsafe fn per_axis<T>(&self, first: *const i64) -> &'a [T] {
        match self.raw.ndim {
            // SAFETY: both have an item for each axis, and live as long as the tensor.
            rank @ 1.. => unsafe { slice::from_raw_parts(first.cast(), rank as usize) },
            _ => &[],
        }
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        // SAFETY: packrt only builds for targets whose `usize` has 64 bits.
        unsafe { self.per_axis(self.raw.shape) }
    }

    /// The step along each axis, in elements. `None` means that the tensor is contiguous.
    #[inline]
    pub fn strides(&self) -> Option<&'a [isize]> {
        // SAFETY: the strides are only read if the host gave some.
        (!self.raw.strides.is_null()).then(|| unsafe { self.per_axis(self.raw.strides) })
    }

    /// The type of its elements.
    ///
    /// # Errors
    /// If DLPack has no such type.
    pub fn dtype(&self) -> Result<DataType> {
        DataType::new(self.raw.dtype.code, self.raw.dtype.bits, self.raw.dtype.lanes)
    }

    /// Where its memory is.
    #[inline]
    pub fn device(&self) -> Device {
        let device = self.raw.device;
        Device::new(DeviceKind::from_code(device.device_type as i32), device.device_id as u32)
    }

    /// The address of the first element, on the CPU, CUDA or ROCm: what a launch of a kernel takes.
    #[inline]
    pub fn data(&self) -> *mut c_void {
        self.raw.data.wrapping_byte_add(self.raw.byte_offset as usize)
    }

    /// Checks the shape.
    ///
    /// # Errors
    /// A `ValueError` that names both shapes, if they differ.
    #[inline]
    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        #[cold]
        fn differ(expected: &[usize], found: &[usize]) -> Error {
            Error::new(ErrorKind::VALUE, format!("expected the shape {expected:?}, got {found:?}"))
        }
        let own = self.shape();
        // Comparing the slices would call `memcmp`, which costs more than a short loop.
        let is_same =
            own.len() == shape.len() && own.iter().zip(shape).all(|(own, other)| own == other);
        if is_same { Ok(()) } else { Err(differ(shape, own)) }
    }

    /// The elements, without a copy.
    ///
    /// # Errors
    /// A `TypeError` if they are not `T`s. A `ValueError` unless they are on the CPU, contiguous and aligned.
    #[inline]
    pub fn as_slice<T: Number>(&self) -> Result<&'a [T]> {
        // SAFETY: `elements` has checked them, any bits make a `T`, and by `new` nothing writes them.
        self.elements().map(|elements| unsafe { &*elements })
    }

    #[inline]
    fn elements<T: Element>(&self) -> Result<*mut [T]> {
        let (dtype, first) = (self.raw.dtype, self.data().cast::<T>());
        let holds_t =
            (dtype.code, dtype.bits, dtype.lanes) == (T::DTYPE.code(), T::DTYPE.bits(), 1);
        match self.dense_len {
            Some(0) if holds_t => Ok(&mut []),
            Some(len) if holds_t && first.is_aligned() && !first.is_null() => {
                Ok(std::ptr::slice_from_raw_parts_mut(first, len))
            }
            _ => Err(self.unsliceable(T::DTYPE)),
        }
    }

    #[cold]
    fn unsliceable(self, wanted: DataType) -> Error {
        let (kind, message) = match self.dtype() {
            Err(error) => return error,
            Ok(dtype) if dtype != wanted => {
                (ErrorKind::TYPE, format!("expected a tensor of {wanted}, got {dtype}"))
            }
            _ if !self.device().is_host() => (
                ErrorKind::VALUE,
                format!("expected a tensor on the CPU, got one on {}", self.device()),
            ),
            _ if self.dense_len.is_none() => {
                let strides = self.strides().unwrap_or_default();
                (
                    ErrorKind::VALUE,
                    format!("expected a contiguous tensor, got the strides {strides:?}"),
                )
            }
            _ => (
                ErrorKind::VALUE,
                format!("expected aligned elements of {wanted}, got them at {:?}", self.data()),
            ),
        };
        Error::new(kind, message)
    }

    /// The addresses that a slice of it would cover.
    #[inline]
    pub(crate) fn sliceable_bytes(&self) -> Range<usize> {
        let (start, item) = (self.data().addr(), usize::from(self.raw.dtype.bits / 8));
        start..start.wrapping_add(self.dense_len.unwrap_or(0).wrapping_mul(item))
    }
}

impl fmt::Debug for TensorRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?} on {})", self.shape(), self.device())
    }
}

/// A tensor to write. A call is refused if its slice would overlap that of another argument.
#[derive(Debug)]
pub struct TensorMut<'a>(TensorRef<'a>);

impl<'a> TensorMut<'a> {
    /// # Safety
    /// No other slice of the tensor's memory is made during `'a`.
    #[inline]
    pub(crate) unsafe fn new(tensor: TensorRef<'a>) -> Self {
        Self(tensor)
    }

    /// A view to read, which rules out writing while it lives.
    #[inline]
    pub fn view(&self) -> TensorRef<'_> {
        self.0
    }

    /// As [`TensorRef::shape`].
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        self.0.shape()
    }

    /// As [`TensorRef::expect_shape`].
    ///
    /// # Errors
    /// If the shapes differ.
    #[inline]
    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        self.0.expect_shape(shape)
    }

    /// The elements, without a copy.
    ///
    /// # Errors
    /// As for [`TensorRef::as_slice`].
    #[inline]
    pub fn as_mut_slice<T: Number>(&mut self) -> Result<&mut [T]> {
        self.reborrow().into_slice()
    }

    #[inline]
    fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut(self.0)
    }

    #[inline]
    pub(crate) fn into_slice<T: Number>(self) -> Result<&'a mut [T]> {
        // SAFETY: `elements` has checked them, any bits make a `T`, and by `new` they are ours alone.
        self.0.elements().map(|elements| unsafe { &mut *elements })
    }
}
