//! Tensor objects and DLPack.

use std::ptr::NonNull;

use dlpack_rs::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor};

use crate::abi::pointers::{Handle, Out, need, produce};
use crate::base::Description;
use crate::base::{DeviceKind, Result, ensure};
use crate::object::Object;
use crate::tensor::{Keeper, Managed, Tensor, TensorRef};

/// Null, or a valid DLPack tensor that the callee owns if it succeeds.
#[derive(Debug)]
#[repr(transparent)]
pub struct Offered<M>(pub(crate) Option<NonNull<M>>);

fn import<M: Managed>(managed: Offered<M>, alignment: i32, contiguous: i32) -> Result<Object> {
    let managed = need(managed.0, "a DLPack tensor")?;
    // SAFETY: an `Offered` is a valid DLPack tensor that is ours once the import succeeds. Before
    // that only its description is read, after `flags` has checked the version.
    unsafe {
        managed.as_ref().flags()?;
        let raw = managed.as_ref().tensor();

        ensure!(
            contiguous == 0 || TensorRef::from_raw(raw)?.is_contiguous(),
            VALUE,
            "expected a contiguous tensor, got a strided one"
        );
        let start = if raw.device().uses_descriptors() { 0 } else { raw.data.addr() }
            .wrapping_add(raw.byte_offset as usize);
        ensure!(
            alignment <= 0 || start.is_multiple_of(alignment as usize),
            VALUE,
            "expected data aligned to {alignment} bytes, got {start:#x}"
        );
        Tensor::from_managed(managed).map(on_callers_streams)
    }
}

/// As in tvm-ffi, a C caller on CUDA or ROCm knows every stream, and orders its memory's reuse itself.
pub(super) fn on_callers_streams(imported: Tensor) -> Object {
    let is_cuda_like = matches!(imported.device().kind(), DeviceKind::CUDA | DeviceKind::ROCM);
    // One of our own exports comes back as the tensor that others hold.
    if is_cuda_like && imported.is_unshared() {
        imported.storage().release_at_once();
    }
    imported.into_object()
}

pub extern "C" fn TVMFFITensorFromDLPack(
    managed: Offered<DLManagedTensor>,
    alignment: i32,
    contiguous: i32,
    out: Out<'_, Object>,
) -> i32 {
    produce("TVMFFITensorFromDLPack", out, || import(managed, alignment, contiguous))
}

pub extern "C" fn TVMFFITensorFromDLPackVersioned(
    managed: Offered<DLManagedTensorVersioned>,
    alignment: i32,
    contiguous: i32,
    out: Out<'_, Object>,
) -> i32 {
    produce("TVMFFITensorFromDLPackVersioned", out, || import(managed, alignment, contiguous))
}

pub extern "C" fn TVMFFITensorToDLPack(
    tensor: Handle,
    out: Out<'_, NonNull<DLManagedTensor>>,
) -> i32 {
    produce("TVMFFITensorToDLPack", out, || tensor.value().get::<Tensor>()?.export())
}

pub extern "C" fn TVMFFITensorToDLPackVersioned(
    tensor: Handle,
    out: Out<'_, NonNull<DLManagedTensorVersioned>>,
) -> i32 {
    produce("TVMFFITensorToDLPackVersioned", out, || tensor.value().get::<Tensor>()?.export())
}

/// # Safety
/// `prototype` describes memory that `source` keeps alive.
pub unsafe extern "C" fn TVMFFITensorCreateUnsafeView(
    source: Handle,
    prototype: Option<&DLTensor>,
    out: Out<'_, Object>,
) -> i32 {
    produce("TVMFFITensorCreateUnsafeView", out, || {
        let source: Tensor = source.value().get()?;
        let raw = *need(prototype, "a prototype")?;
        let claim = crate::tensor::OwnedClaim::new(source.storage(), crate::tensor::Use::Native)?;
        // SAFETY: the caller vouches that `source` keeps the memory described. The claim holds the
        // source's storage for as long as the view lives, and rules out slices of it.
        Ok(unsafe {
            TensorRef::from_raw(&raw)?.wrap(Keeper::Boxed(Box::new(claim)), source.is_read_only())
        }
        .into_object())
    })
}
