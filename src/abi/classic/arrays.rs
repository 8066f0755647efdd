//! Arrays, their copies, and DLPack.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use dlpack_rs::ffi::{DLManagedTensor, DLTensor};

use super::boxed::{self, ClassicHeader, ClassicObject};
use crate::abi::ffi::{Offered, extents};
use crate::abi::pointers::{Out, entry, need, produce};
use crate::abi::streams;
use crate::base::Description;
use crate::base::{DataType, Device, Result, ensure};
use crate::tensor::{Tensor, TensorRef};

/// Null, or the description inside an array object.
#[derive(Debug)]
#[repr(transparent)]
pub struct ArrayHandle(*mut DLTensor);

impl ArrayHandle {
    #[inline]
    fn new(tensor: Tensor) -> Result<Self> {
        Ok(Self(ManuallyDrop::new(ClassicObject::from_tensor(tensor)?).array_handle()))
    }

    #[inline]
    fn object(&self) -> Option<ManuallyDrop<ClassicObject>> {
        // SAFETY: a handle that is not null is the description inside an array object, just after
        // its header. The C caller's reference keeps that object alive for the call.
        NonNull::new(self.0)
            .map(|raw| unsafe { ClassicObject::borrow_raw(raw.cast::<ClassicHeader>().sub(1)) })
    }
}

/// Null, or any valid classic description: an array's, or one on the caller's stack.
#[derive(Debug)]
#[repr(transparent)]
pub struct Described(*const DLTensor);

/// Classic TVM gives each element a whole number of bytes, however narrow it is.
pub(super) fn unpacked(dtype: DataType) -> DataType {
    match dtype.item_size() {
        Some(_) => dtype,
        None => DataType::unchecked(DataType::CODE_UINT, 8, dtype.item_bits().div_ceil(8) as u16),
    }
}

impl Described {
    /// Lends the tensor to `body`, in a type that is only good for copying.
    fn with<T>(&self, what: &str, body: impl FnOnce(TensorRef<'_>) -> Result<T>) -> Result<T> {
        // SAFETY: a `Described` comes only from a C caller, who keeps the description and its
        // memory valid for the call. That memory must have whole bytes for each element.
        unsafe {
            let raw = *need(self.0.as_ref(), what)?;
            body(TensorRef::from_raw(
                &raw.with_dtype(unpacked(raw.dtype().out_of_classic().checked()?)),
            )?)
        }
    }
}

/// An array as classic TVM allocates it.
#[inline]
pub(crate) fn allocate_array(shape: &[usize], dtype: DataType, device: Device) -> Result<Tensor> {
    let bits = dtype.checked()?.bits();
    let is_narrow_integer = matches!(bits, 1 | 4) && dtype.code() <= DataType::CODE_UINT;
    let valid = bits >= 8 && bits.is_power_of_two()
        || is_narrow_integer
        || dtype.code() > DataType::CODE_BOOL;
    ensure!(
        valid,
        VALUE,
        "expected a width that is a power of two from 8 up, or 1 or 4 for integers, got {dtype}"
    );
    let tensor = Tensor::empty(shape, unpacked(dtype), device)?;
    if tensor.dtype() == dtype { Ok(tensor) } else { tensor.view(shape, dtype, 0) }
}

/// # Safety
/// `shape` holds `rank` extents.
#[inline]
pub unsafe extern "C" fn TVMArrayAlloc(
    shape: *const i64,
    rank: i32,
    code: i32,
    bits: i32,
    lanes: i32,
    device_type: i32,
    device_id: i32,
    out: Out<'_, ArrayHandle>,
) -> i32 {
    produce("TVMArrayAlloc", out, || {
        let dtype = DataType::from_classic_numbers(code.into(), bits.into(), lanes.into())?;
        // SAFETY: the C caller's `shape` holds `rank` extents, which `allocate_array` copies.
        let shape = unsafe { extents(shape, rank) }?;
        ArrayHandle::new(allocate_array(shape, dtype, Device::from_c(device_type, device_id))?)
    })
}

#[inline]
pub extern "C" fn TVMArrayFree(array: ArrayHandle) -> i32 {
    drop(array.object().map(ManuallyDrop::into_inner));
    0
}

pub extern "C" fn TVMArrayGetTypeIndex(array: ArrayHandle, out: Out<'_, u32>) -> i32 {
    produce("TVMArrayGetTypeIndex", out, || Ok(need(array.object(), "an array")?.type_index()))
}

fn expect_buffer(array: TensorRef<'_>, data: *mut c_void, bytes: usize) -> Result<()> {
    let size = array.byte_len();
    ensure!(bytes == size, VALUE, "expected {size} bytes, the array's size, got {bytes}");
    ensure!(bytes == 0 || !data.is_null(), VALUE, "expected a buffer of {bytes} bytes, got null");
    Ok(())
}

/// # Safety
/// `data` holds `bytes` bytes that are not the array's.
pub unsafe extern "C" fn TVMArrayCopyFromBytes(
    array: Described,
    data: *mut c_void,
    bytes: usize,
) -> i32 {
    entry("TVMArrayCopyFromBytes", || {
        array.with("an array", |array| {
            // SAFETY: `bytes` was checked to be the array's size, and the caller's `data` holds
            // that many elsewhere. An array's handle has a claim that rules out slices of it.
            expect_buffer(array, data, bytes).and_then(|()| unsafe { array.unpack(data.cast()) })
        })
    })
}

/// # Safety
/// `data` has room for `bytes` bytes that are not the array's.
pub unsafe extern "C" fn TVMArrayCopyToBytes(
    array: Described,
    data: *mut c_void,
    bytes: usize,
) -> i32 {
    entry("TVMArrayCopyToBytes", || {
        array.with("an array", |array| {
            // SAFETY: `bytes` was checked to be the array's size, and the caller's `data` has room
            // for that many outside the array.
            expect_buffer(array, data, bytes).and_then(|()| unsafe { array.pack(data.cast()) })
        })
    })
}

/// As in TVM only the sizes must match. Unlike there, strides are followed.
///
/// # Safety
/// `stream` is null, or a stream of the device that is not the host.
pub(super) unsafe fn copy(from: &Described, to: &Described, stream: *mut c_void) -> Result<()> {
    from.with("a source", |from| {
        to.with("a target", |to| {
            let (given, room) = (from.byte_len(), to.byte_len());
            ensure!(
                given == room,
                VALUE,
                "expected arrays of one size, got {given} and {room} bytes"
            );
            let device = if from.device().is_host() { to.device() } else { from.device() };
            // SAFETY: the sizes match, and memory that C code holds has no slices. The caller's
            // stream is valid for this call, and is only current until `previous` is restored.
            unsafe {
                let previous = (!stream.is_null())
                    .then(|| streams::resolve(device, stream)?.make_current())
                    .transpose()?;
                let outcome = to.transfer(from);
                previous.map(|previous| previous.make_current()).transpose().and(outcome)
            }
        })
    })
}

/// # Safety
/// `stream` is null, or a stream of the device that is not the host.
pub unsafe extern "C" fn TVMArrayCopyFromTo(
    from: Described,
    to: Described,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the C caller passes null or a stream of the copy's device, valid for this call.
    entry("TVMArrayCopyFromTo", || unsafe { copy(&from, &to, stream) })
}

/// Any layout and alignment is accepted; kernel calls adapt what they must.
#[inline]
pub extern "C" fn TVMArrayFromDLPack(
    managed: Offered<DLManagedTensor>,
    out: Out<'_, ArrayHandle>,
) -> i32 {
    produce("TVMArrayFromDLPack", out, || {
        let managed = need(managed.0, "a DLPack tensor")?;
        // Frameworks use DLPack's codes; only classic TVM's `bool` is not one of them.
        let translate =
            |dtype| if dtype == DataType::CLASSIC_BOOL { DataType::BOOL } else { dtype };
        // SAFETY: an `Offered` that is not null is a valid DLPack tensor that the C caller gives
        // up. `translate` only renames classic TVM's bool, whose elements are bytes already.
        ArrayHandle::new(unsafe { Tensor::import_translated(managed, translate) }?)
    })
}

#[inline]
pub extern "C" fn TVMArrayToDLPack(
    array: ArrayHandle,
    out: Out<'_, NonNull<DLManagedTensor>>,
) -> i32 {
    produce("TVMArrayToDLPack", out, || {
        let object = need(array.object(), "an array")?;
        ensure!(
            object.type_index() == boxed::ND_ARRAY,
            TYPE,
            "expected an array, got an object of type {}",
            object.type_index()
        );
        object.tensor().map_or_else(|| object.to_value()?.get::<Tensor>()?.export(), Tensor::export)
    })
}

pub extern "C" fn TVMDLManagedTensorCallDeleter(managed: Offered<DLManagedTensor>) {
    // SAFETY: an `Offered` that is not null is a live DLPack tensor that the C caller gives up, so
    // its deleter runs once.
    managed
        .0
        .map(|managed| unsafe { managed.as_ref().deleter.map(|delete| delete(managed.as_ptr())) });
}
