//! What an AOT library says about its model, in C structures that one of its functions points to.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use crate::base::{DataType, Device, Reader, Result, ensure, error, limits};
use crate::device::pool::Purpose;
use crate::module::Module;
use crate::tensor::{Tensor, layout};
use crate::weights::record;

const VERSION: i64 = 1;

#[repr(C)]
struct List<T> {
    first: *const T,
    len: i64,
}

/// `TVMMetadata`.
#[repr(C)]
struct RawMetadata {
    version: i64,
    inputs: List<RawTensor>,
    outputs: List<RawTensor>,
    workspaces: List<RawTensor>,
    constants: List<RawConstant>,
    name: *const c_char,
}

/// `TVMTensorInfo`.
#[repr(C)]
struct RawTensor {
    name: *const c_char,
    shape: List<i64>,
    dtype: DataType,
}

/// `TVMConstantInfo`. Its data is a serialised tensor.
#[repr(C)]
struct RawConstant {
    name: *const c_char,
    offset: usize,
    len: i64,
    data: *const u8,
}

pub(in crate::model) struct TensorInfo {
    pub(in crate::model) name: String,
    pub(in crate::model) shape: Vec<usize>,
    pub(in crate::model) dtype: DataType,
}

pub(super) struct Metadata {
    pub(super) name: String,
    pub(super) inputs: Vec<TensorInfo>,
    pub(super) outputs: Vec<TensorInfo>,
    pub(super) workspaces: Vec<TensorInfo>,
    /// The pool of weights, which a model takes exactly if it has workspaces.
    pub(super) constants: Option<Tensor>,
}

impl<T> List<T> {
    /// # Safety
    /// Unless the pointer is null, that many items are there for as long as `self` is.
    unsafe fn items(&self, limit: usize, what: &str) -> Result<&[T]> {
        let len = self.len;
        ensure!(
            (0..=limit as i64).contains(&len),
            VALUE,
            "expected at most {limit} {what}, got {len}"
        );
        ensure!(len == 0 || !self.first.is_null(), VALUE, "expected {len} {what}, got null");
        // SAFETY: the pointer is only used if it is not null.
        Ok(if len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.first, len as usize) } })
    }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn name(text: *const c_char) -> Result<String> {
    ensure!(!text.is_null(), VALUE, "expected a name, got null");
    // SAFETY: it is not null.
    let name = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    limits::check_name(&name).map(|()| name.into_owned())
}

/// # Safety
/// Every pointer in the list is null or valid.
unsafe fn tensors(list: &List<RawTensor>, what: &str) -> Result<Vec<TensorInfo>> {
    // SAFETY: the caller vouches for the list, and for each item's name and shape.
    let read = |raw: &RawTensor| unsafe {
        let shape = layout::unsigned(raw.shape.items(limits::RANK, "axes")?)?.to_vec();
        Ok(TensorInfo {
            name: name(raw.name)?,
            shape,
            dtype: raw.dtype.out_of_classic().checked()?,
        })
    };
    // SAFETY: the caller vouches for the list.
    unsafe { list.items(limits::AOT_TENSORS, what) }?.iter().map(read).collect()
}

/// # Safety
/// Every pointer in the list is null or valid.
unsafe fn constant_pool(list: &List<RawConstant>) -> Result<Tensor> {
    const LARGEST: usize = i32::MAX as usize;
    // SAFETY: the caller vouches for the list.
    let constants = unsafe { list.items(limits::AOT_TENSORS, "constants") }?;
    let mut placed = Vec::new();
    for constant in constants.iter().filter(|constant| constant.len != 0) {
        let record = List { first: constant.data, len: constant.len };
        // SAFETY: the caller vouches for each constant's bytes.
        let record = unsafe { record.items(LARGEST, "bytes") }?;
        let tensor =
            Reader::decode(record, |reader| record::read_with(reader, DataType::out_of_classic))?;
        placed.push((constant.offset..constant.offset.saturating_add(tensor.byte_len()), tensor));
    }
    let bytes = placed.iter().map(|(place, _)| place.end).max().unwrap_or(0);
    ensure!(bytes <= LARGEST, VALUE, "expected at most {LARGEST} bytes of constants, got {bytes}");
    let pool = Tensor::allocate(&[bytes], DataType::U8, Device::CPU, Purpose::Lasting)?;
    for (place, tensor) in placed {
        pool.write::<u8>()?[place].copy_from_slice(&tensor.to_bytes()?);
    }
    pool.give_up_slices().map(|()| pool)
}

impl Metadata {
    pub(super) fn of(module: &Module) -> Result<Self> {
        let getter = module.find("get_c_metadata", true)?.filter(crate::loader::is_compiled);
        let address: *mut c_void =
            getter.ok_or_else(|| error!(VALUE, "the library has no `get_c_metadata`"))?.call(())?;
        ensure!(!address.is_null(), VALUE, "`get_c_metadata` returned null");
        // SAFETY: the function is the library's own, whose loader vouched for what it returns, and
        // `module` keeps it mapped. Only the version is read before the layout is known.
        unsafe {
            let version = address.cast::<i64>().read();
            ensure!(version == VERSION, UNSUPPORTED, "expected version {VERSION}, got {version}");
            let raw = &*address.cast::<RawMetadata>();
            let workspaces = tensors(&raw.workspaces, "workspaces")?;
            Ok(Self {
                name: name(raw.name)?,
                inputs: tensors(&raw.inputs, "inputs")?,
                outputs: tensors(&raw.outputs, "outputs")?,
                constants: workspaces.first().map(|_| constant_pool(&raw.constants)).transpose()?,
                workspaces,
            })
        }
    }
}
