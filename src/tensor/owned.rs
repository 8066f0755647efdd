use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::AtomicBool;

use dlpack_rs::ffi::DLTensor;
use smallvec::SmallVec;

use super::{Keeper, Storage, TensorRef, layout};
use crate::base::Description;
use crate::base::{DataType, Device, Element, Result};
use crate::object::convert::{object_conversions, sealed};
use crate::object::{Body, Object, Ref, Value, ValueRef, type_index};

#[repr(C)]
pub(super) struct TensorBody {
    pub(super) raw: DLTensor,
    pub(super) storage: Ref<Storage>,
    /// The extents, then the strides.
    dims: SmallVec<[isize; 12]>,
    /// Whether a kernel can take the tensor as it is, worked out once.
    pub(super) kernel_ready: bool,
    /// See [`Tensor::vouched`]. It is set before anything else sees the tensor.
    pub(super) is_vouched: AtomicBool,
}

// SAFETY: the description never changes, and the storage's state orders uses of the data.
unsafe impl Send for TensorBody {}
// SAFETY: shared use only reads the description, and claims on the data are atomic.
unsafe impl Sync for TensorBody {}

// SAFETY: a tensor object starts with a `DLTensor`.
unsafe impl Body for TensorBody {
    const TYPE_INDEX: i32 = type_index::TENSOR;
}

/// An n-dimensional array on some device.
///
/// Clones and views share memory, as in NumPy, so a kernel writes its output through `&Tensor`.
/// Slices come from guards ([`read`](Self::read), [`write`](Self::write)); a use that conflicts
/// with another is an error, never a wait.
///
/// ```
/// # use packrt::Tensor;
/// let matrix = Tensor::from_slice(&[1, 2, 3, 4, 5, 6], [2, 3])?;
/// matrix.write::<i32>()?[0] = 9;
/// assert_eq!(matrix.permute([1, 0])?.to_vec::<i32>()?, [9, 4, 2, 5, 3, 6]);
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone)]
#[repr(transparent)]
pub struct Tensor(pub(super) Ref<TensorBody>);

/// Where a tensor's elements are, within its storage.
#[derive(Clone, Copy)]
pub(super) struct Placement<'a> {
    pub(super) data: *mut c_void,
    pub(super) byte_offset: usize,
    pub(super) shape: &'a [usize],
    /// `None` means compact.
    pub(super) strides: Option<&'a [isize]>,
    pub(super) dtype: DataType,
}

/// Builds the extents and strides where they will stay, as moving what was just written stalls.
///
/// # Safety
/// `place` is room for the list, which nothing else refers to.
#[inline(always)]
unsafe fn write_dims(
    place: *mut SmallVec<[isize; 12]>,
    shape: &[usize],
    strides: Option<&[isize]>,
) {
    let inline = |[a, b, c, d]: [usize; 4], len| {
        let [a, b, c, d] = [a, b, c, d].map(|dim| dim as isize);
        SmallVec::from_buf_and_len([a, b, c, d, 0, 0, 0, 0, 0, 0, 0, 0], len)
    };
    // SAFETY: the room is this function's alone, and is written before it is borrowed.
    let dims = unsafe {
        match (shape, strides) {
            // The commonest tensors, with no loop.
            (&[len], None) => return place.write(inline([len, 1, 0, 0], 2)),
            (&[rows, columns], None) => return place.write(inline([rows, columns, columns, 1], 4)),
            _ if shape.len() <= 6 => place.write(inline([0; 4], 2 * shape.len())),
            _ => place.write(SmallVec::from_elem(0, 2 * shape.len())),
        }
        &mut *place
    };
    let (extents, steps) = dims.split_at_mut(shape.len());
    extents.iter_mut().zip(shape).for_each(|(slot, extent)| *slot = *extent as isize);
    match strides {
        Some(strides) => steps.copy_from_slice(strides),
        None => layout::write_compact_strides(shape, steps),
    }
}

impl Tensor {
    /// # Safety
    /// The layout has been checked for overflow, and reaches only memory that `storage` keeps.
    #[inline(always)]
    pub(super) unsafe fn assemble(storage: Ref<Storage>, placement: Placement<'_>) -> Self {
        let Placement { data, byte_offset, shape, strides, dtype } = placement;
        let (rank, device, byte_offset) = (shape.len(), storage.device, byte_offset as u64);
        let describe = move |shape, strides| DLTensor {
            data,
            device: device.into(),
            ndim: rank as i32,
            dtype: dtype.into(),
            shape,
            strides,
            byte_offset,
        };
        // PyTorch gives strides even for a compact array.
        let is_compact = |strides: &[isize]| {
            let step = |step: isize, (extent, stride): (&usize, &isize)| {
                (*stride == step && *extent > 0).then(|| step * *extent as isize)
            };
            shape.iter().zip(strides).rev().try_fold(1, step).is_some()
        };
        let strides = strides.filter(|strides| !is_compact(strides));
        let kernel_ready = strides.is_none()
            && super::borrowed::starts_aligned(&describe(ptr::null_mut(), ptr::null_mut()));
        // SAFETY: `in_place` gives room for a body that nothing else refers to. All five fields are
        // written, and `dims` is written before it is borrowed.
        Self(unsafe {
            Ref::in_place(
                #[inline(always)]
                move |body: *mut TensorBody| {
                    write_dims(&raw mut (*body).dims, shape, strides);
                    let extents: *mut i64 = (*body).dims.as_mut_ptr().cast();
                    (&raw mut (*body).raw).write(describe(extents, extents.wrapping_add(rank)));
                    (&raw mut (*body).storage).write(storage);
                    (&raw mut (*body).kernel_ready).write(kernel_ready);
                    (&raw mut (*body).is_vouched).write(false.into());
                },
            )
        })
    }

    /// Lends the tensor in the form that closures receive.
    #[inline]
    pub fn as_ref(&self) -> TensorRef<'_> {
        TensorRef::of(self)
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.as_ref().shape()
    }

    /// The step along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.0.dims[self.0.dims.len() / 2..]
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DataType {
        self.0.raw.dtype()
    }

    /// The device that holds the elements.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.raw.device()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.as_ref().len()
    }

    /// Whether there are no elements. A tensor with no axes has one.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the elements when packed together.
    pub fn byte_len(&self) -> usize {
        self.as_ref().byte_len()
    }

    /// DLPack's `byte_offset`: how far the first element is from the `data` pointer.
    pub fn byte_offset(&self) -> usize {
        self.0.raw.byte_offset as usize
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.as_ref().is_contiguous()
    }

    /// The first element's address, on the host, CUDA or ROCm. Other devices give null.
    pub fn as_ptr(&self) -> *mut c_void {
        if self.device().uses_descriptors() {
            ptr::null_mut()
        } else {
            self.as_ref().address().pointer().cast()
        }
    }

    /// See [`TensorRef::to_vec`].
    ///
    /// # Errors
    /// As there.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.as_ref().to_vec()
    }

    /// See [`TensorRef::to_bytes`].
    ///
    /// # Errors
    /// As there.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.as_ref().to_bytes()
    }

    /// See [`TensorRef::copy_to`].
    ///
    /// # Errors
    /// As there.
    pub fn copy_to(&self, device: Device) -> Result<Tensor> {
        self.as_ref().copy_to(device)
    }

    /// See [`TensorRef::copy_from`].
    ///
    /// # Errors
    /// As there.
    pub fn copy_from<'a>(&self, source: impl Into<TensorRef<'a>>) -> Result<()> {
        self.as_ref().copy_from(source)
    }

    /// See [`TensorRef::copy_from_slice`].
    ///
    /// # Errors
    /// As there.
    pub fn copy_from_slice<T: Element>(&self, elements: &[T]) -> Result<()> {
        self.as_ref().copy_from_slice(elements)
    }

    #[inline]
    pub(crate) fn storage(&self) -> &Ref<Storage> {
        &self.0.storage
    }

    #[inline]
    pub(crate) fn object(&self) -> &Object {
        self.0.object()
    }

    #[inline]
    pub(crate) fn into_object(self) -> Object {
        self.0.into_object()
    }

    /// The value's own reference, if it is to a tensor that was made here.
    #[inline]
    pub(crate) fn take(value: Value) -> Result<Self, Value> {
        let Some(tensor) = value.view().object().and_then(Self::downcast) else {
            return Err(value);
        };
        // SAFETY: the value is forgotten, so its reference passes to the copy.
        let tensor = unsafe { ptr::read(tensor) };
        std::mem::forget(value);
        Ok(tensor)
    }

    /// The object as a `Tensor`, if it is one that was made here.
    #[inline]
    pub(crate) fn downcast(object: &Object) -> Option<&Self> {
        // SAFETY: `Tensor` is a transparent wrapper of this reference.
        object.downcast::<TensorBody>().map(|body| unsafe { &*ptr::from_ref(body).cast::<Self>() })
    }
}

object_conversions!(Tensor);

impl sealed::FromValue<'_> for Tensor {
    const IS_OWNED: bool = true;

    /// A model with one output returns it bare.
    fn vec_from_value(value: &ValueRef<'_>) -> Result<Vec<Self>> {
        match value.kind() {
            crate::object::ValueKind::Tensor => Ok(vec![value.get()?]),
            _ => crate::object::convert::items(value),
        }
    }

    #[inline]
    fn from_value(value: &ValueRef<'_>) -> Result<Self> {
        if let Some(tensor) = value.object().and_then(Self::downcast) {
            return Ok(tensor.clone());
        }
        let borrowed: TensorRef<'_> = value.get()?;
        match value.object() {
            // SAFETY: a tensor object keeps its memory alive.
            Some(object) => Ok(unsafe { borrowed.wrap(Keeper::Object(object.clone()), false) }),
            None => Err(value.mismatch("a tensor that can be kept (take a TensorRef instead)")),
        }
    }
}
