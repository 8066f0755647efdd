//! Zero-copy exchange with other libraries.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use dlpack_rs::ffi::DLDeviceType::{kDLCPU, kDLTPUHost};
use dlpack_rs::ffi::{self, DLManagedTensorVersioned, DLTensor};

use super::{Claim, Keeper, Managed, ManagedTensor, Tensor, TensorRef, Use};
use crate::base::Description;
use crate::base::{Context, DataType, DeviceKind, Result, ensure, fail};
use crate::device::{Address, Descriptor, DeviceState};
use crate::object::slab;

#[repr(C)]
struct Export<M> {
    managed: M,
    _range: Option<Box<dyn Send + Sync>>,
    _claim: Claim<'static>,
    /// Owns the memory, the extents and the strides.
    tensor: Tensor,
}

/// # Safety
/// `managed` is null, or came from `Tensor::export` and is not used again.
unsafe extern "C" fn delete_export<M>(managed: *mut M) {
    if let Some(export) = NonNull::new(managed.cast::<Export<M>>()) {
        // SAFETY: the structure is the first field of an `Export` from the slab.
        unsafe {
            export.drop_in_place();
            slab::free(export);
        }
    }
}

/// # Safety
/// `managed` is a live `M`, and is not used again.
unsafe fn call_deleter<M: Managed>(managed: *mut c_void) {
    // SAFETY: the caller's `managed` is a live `M`, not used again, so its deleter runs once.
    unsafe { (*managed.cast::<M>()).deleter().map(|deleter| deleter(managed.cast())) };
}

impl Tensor {
    /// Shares the memory as a `DLManagedTensorVersioned`, whose deleter the consumer must call.
    ///
    /// Until then the tensor offers no slices. Work on a GPU is not waited for.
    ///
    /// # Errors
    /// If a slice of the memory exists, or DLPack defines no handle for the device.
    pub fn to_dlpack(&self) -> Result<NonNull<c_void>> {
        self.export::<DLManagedTensorVersioned>().map(NonNull::cast)
    }

    /// Like [`to_dlpack`](Self::to_dlpack), as either of DLPack's structures in [`dlpack_rs`].
    ///
    /// ```
    /// # use packrt::Tensor;
    /// use packrt::dlpack_rs::ffi::DLManagedTensorVersioned;
    ///
    /// let tensor = Tensor::from_slice(&[1.0f32, 2.0], [2])?;
    /// let managed = tensor.to_managed::<DLManagedTensorVersioned>()?;
    /// // SAFETY: the structure was just exported, and nothing else has it.
    /// let shared = unsafe { Tensor::from_managed(managed)? };
    /// assert_eq!(shared.as_ptr(), tensor.as_ptr());
    /// # Ok::<(), packrt::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for that, and if the legacy structure is asked for a read-only tensor.
    pub fn to_managed<M: ManagedTensor>(&self) -> Result<NonNull<M>> {
        ensure!(
            M::HAS_FLAGS || !(self.storage().came_read_only || self.is_frozen()),
            BORROW,
            "exporting a tensor: the legacy form cannot mark it read-only"
        );
        self.export()
    }

    #[inline]
    pub(crate) fn export<M: Managed>(&self) -> Result<NonNull<M>> {
        let (raw, range) = self.exported_form().context(|| "exporting a tensor")?;
        // SAFETY: the claim goes into an `Export` with a clone of the tensor, and is dropped first.
        let claim = unsafe { self.storage().access.claim(Use::Native)?.unbound() };
        // With the claim held, the tensor cannot be frozen after this.
        let flags = if self.is_read_only() { ffi::DLPACK_FLAG_BITMASK_READ_ONLY } else { 0 };
        let managed = M::new(raw, flags, delete_export::<M>);
        let mut managed =
            slab::allocate(Export { managed, _range: range, _claim: claim, tensor: self.clone() })
                .cast::<M>();
        // SAFETY: nothing else refers to the new structure.
        unsafe { managed.as_mut().set_manager(managed.as_ptr().cast()) };
        Ok(managed)
    }

    /// The tensor in DLPack's meaning, and what keeps its `data` valid beyond the tensor itself.
    ///
    /// On a GPU it has no byte offset if that can be helped, since many consumers ignore one.
    #[inline]
    fn exported_form(&self) -> Result<(DLTensor, Option<Box<dyn Send + Sync>>)> {
        let (raw, device) = (self.0.raw, self.device());
        if device.is_host() {
            return Ok((raw, None));
        }
        let start = self.as_ref().address();
        let at = |data, offset| DLTensor { data, byte_offset: offset as u64, ..raw };
        if matches!(device.kind(), DeviceKind::CUDA | DeviceKind::ROCM) {
            return Ok((at(start.pointer().cast(), 0), None));
        }
        let Some(handle) = NonNull::new(start.handle).filter(|_| device.uses_descriptors()) else {
            return Ok((at(start.handle, start.offset), None));
        };
        let (api, span) = (&DeviceState::of(device)?.api, self.as_ref().span()?);
        // SAFETY: the tensor keeps its handle alive, and that covers the tensor's span.
        unsafe {
            if start.offset > 0
                && span.start == 0
                && span.end > 0
                && let Some((data, range)) = api.export_range(start, span.end as usize)?
            {
                return Ok((at(data.as_ptr(), 0), Some(range)));
            }
            Ok((at(api.export_memory(handle)?.as_ptr(), start.offset), None))
        }
    }

    /// Drops the tensor. If it is the last user of imported memory, its owner is released at once.
    ///
    /// An ordinary drop keeps the owner of GPU memory until the work enqueued so far has run, which
    /// takes calls to the driver.
    ///
    /// # Safety
    /// Whatever the owner does with the memory next is ordered after all the work that uses it, as
    /// when that work is on the stream of the owner's own allocator.
    pub unsafe fn drop_in_stream_order(self) {
        if self.is_unshared() {
            self.storage().release_at_once();
        }
    }

    /// Takes over either of DLPack's managed tensors, without copying.
    ///
    /// The result offers copies but no slices, since the producer may still write to it.
    ///
    /// # Safety
    /// `managed` follows DLPack, its elements are initialised, and any thread may call its deleter.
    ///
    /// # Errors
    /// If the version, type or layout is invalid. The caller then still owns `managed`.
    #[inline]
    pub unsafe fn from_managed<M: ManagedTensor>(managed: NonNull<M>) -> Result<Self> {
        // SAFETY: the caller gives up a valid DLPack tensor, and its type is taken unchanged.
        unsafe { Self::import_translated(managed, |dtype| dtype) }
    }

    /// Imports a tensor whose type code `translate` interprets.
    ///
    /// # Safety
    /// As for [`from_managed`](Self::from_managed), with the translated type.
    #[inline]
    pub(crate) unsafe fn import_translated<M: Managed>(
        managed: NonNull<M>,
        translate: impl Fn(DataType) -> DataType,
    ) -> Result<Self> {
        // SAFETY: `managed` is valid until its deleter runs, which any thread may do: here for an
        // `Export`, known by its deleter, or else in a keeper that is made once nothing can fail.
        let import = || unsafe {
            let flags = managed.as_ref().flags()?;
            let raw = managed.as_ref().tensor();
            let raw = raw.with_dtype(translate(raw.dtype()));
            let read_only = flags & ffi::DLPACK_FLAG_BITMASK_READ_ONLY != 0;
            let own: unsafe extern "C" fn(*mut M) = delete_export::<M>;
            // One of our own exports, if nobody has edited it, is simply its tensor again.
            if managed.as_ref().deleter().is_some_and(|its| ptr::fn_addr_eq(its, own))
                && let Export { tensor, .. } = managed.cast::<Export<M>>().as_ref()
                && tensor.0.raw.is_identical(&raw)
                && tensor.is_read_only() == read_only
            {
                let tensor = tensor.clone();
                delete_export(managed.as_ptr());
                return Ok(tensor);
            }
            if flags & u64::from(ffi::DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0
                && raw.dtype().item_size().is_none()
            {
                fail!(UNSUPPORTED, "expected packed {} elements, got padded ones", raw.dtype());
            }
            let keeper = || Keeper::deleter(managed.as_ptr().cast(), call_deleter::<M>);
            Self::import(&raw, keeper, read_only)
        };
        import().context(|| "importing a DLPack tensor")
    }

    /// Wraps memory in DLPack's meaning. `keeper` is only called on success.
    ///
    /// # Safety
    /// `shape` and `strides` are null or hold `ndim` numbers. The memory described is initialised,
    /// and valid for as long as the keeper lives.
    #[inline]
    pub(super) unsafe fn import(
        raw: &DLTensor,
        keeper: impl FnOnce() -> Keeper,
        read_only: bool,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the shape, the strides and the memory. A `data` that is
        // not yet a descriptor is not followed: only the layout is read.
        let tensor = unsafe { TensorRef::from_raw(raw) }?;
        let device = raw.device();
        let known =
            (kDLCPU..=kDLTPUHost).contains(&raw.device.device_type) && device.index() as i32 >= 0;
        ensure!(known || device.exists(), VALUE, "expected one of DLPack's devices, got {device}");
        let Some(data) = NonNull::new(raw.data).filter(|_| device.uses_descriptors()) else {
            // SAFETY: `data` is null or an address, so needs no conversion, and the caller vouches
            // that the keeper keeps the memory valid.
            return Ok(unsafe { tensor.wrap(keeper(), read_only) });
        };
        let end = raw.byte_offset as usize + tensor.span()?.end as usize;
        // SAFETY: the caller vouches that `data` is this device's memory in DLPack's meaning, up to
        // `end`. The handle made for it is valid while `guard` and the keeper live, as both do.
        unsafe {
            let (handle, guard) = DeviceState::of(device)?.api.import_memory(data, end)?;
            Self::from_handle(
                &DLTensor { data: handle.as_ptr(), ..*raw },
                || (guard, keeper()),
                read_only,
            )
        }
    }

    /// Wraps the memory of a device that uses descriptors. `raw.data` is the back end's handle.
    ///
    /// # Safety
    /// `shape` and `strides` are null or hold `ndim` numbers. The handle covers the layout, and is
    /// valid for as long as the keeper lives.
    pub(crate) unsafe fn from_handle<K: Send + Sync + 'static>(
        raw: &DLTensor,
        keeper: impl FnOnce() -> K,
        read_only: bool,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the shape and the strides. Only the span is computed, so
        // `data`, which is not yet a descriptor, is not followed.
        let Range { start, end } = unsafe { TensorRef::from_raw(raw) }?.span()?;
        let offset = raw.byte_offset;
        ensure!(
            offset as isize + start >= 0,
            VALUE,
            "the strides reach {start} bytes from the offset {offset}"
        );
        let (address, len) =
            (Address { handle: raw.data, offset: 0 }, offset as usize + end as usize);
        let descriptor = Arc::new(Descriptor { address, len });
        let raw = DLTensor { data: Arc::as_ptr(&descriptor).cast_mut().cast(), ..*raw };
        // SAFETY: `data` is now a descriptor, as `from_raw` needs. The storage keeps that, and the
        // caller's keeper, which keeps the handle valid.
        unsafe {
            Ok(TensorRef::from_raw(&raw)?
                .wrap(Keeper::Boxed(Box::new((descriptor, keeper()))), read_only))
        }
    }
}

#[cfg(any(feature = "opencl", feature = "vulkan"))]
impl Tensor {
    /// A compact tensor over the back end's handle that `wrap` makes for that many bytes.
    ///
    /// # Safety
    /// The device uses descriptors, and the handle is valid while what comes with it lives.
    pub(crate) unsafe fn over_handle<K: Send + Sync + 'static>(
        device: crate::Device,
        shape: &[usize],
        dtype: DataType,
        wrap: impl FnOnce(usize) -> Result<(NonNull<c_void>, K)>,
    ) -> Result<Self> {
        let (handle, keeper) = wrap(super::layout::byte_len(shape, dtype)?)?;
        let raw = DLTensor {
            data: handle.as_ptr(),
            device: device.into(),
            ndim: shape.len() as i32,
            dtype: dtype.into(),
            shape: shape.as_ptr().cast_mut().cast(),
            strides: ptr::null_mut(),
            byte_offset: 0,
        };
        // SAFETY: the shape has `ndim` extents, and the caller vouches for the handle.
        unsafe { Self::from_handle(&raw, || keeper, false) }
    }
}
