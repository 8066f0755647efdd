//! The C structures of DLPack 1.x.
#![allow(missing_docs, reason = "DLPack documents them")]

use std::ffi::c_void;
use std::mem::offset_of;

use super::{DataType, Device};

pub(crate) const VERSION: Version = Version { major: 1, minor: 3 };
pub(crate) const FLAG_READ_ONLY: u64 = 1;
pub(crate) const FLAG_SUBBYTE_PADDED: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLTensor {
    pub(crate) data: *mut c_void,
    pub(crate) device: Device,
    pub(crate) ndim: i32,
    pub(crate) dtype: DataType,
    pub(crate) shape: *const i64,
    /// In elements. Null means compact and row-major.
    pub(crate) strides: *const i64,
    pub(crate) byte_offset: u64,
}

#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensor {
    pub(crate) tensor: DLTensor,
    pub(crate) manager: *mut c_void,
    pub(crate) deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Version {
    pub(crate) major: u32,
    pub(crate) minor: u32,
}

#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensorVersioned {
    pub(crate) version: Version,
    pub(crate) manager: *mut c_void,
    pub(crate) deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub(crate) flags: u64,
    pub(crate) tensor: DLTensor,
}

const _: () = {
    assert!(size_of::<DLTensor>() == 48 && offset_of!(DLTensor, dtype) == 20);
    assert!(size_of::<DLManagedTensor>() == 64);
    assert!(offset_of!(DLManagedTensorVersioned, tensor) == 32);
};
