//! DLPack's two managed-tensor structures behind one interface.

use std::ffi::c_void;
use std::ptr;

use dlpack_rs::ffi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION,
    DLPackVersion, DLTensor,
};

use crate::base::{Result, ensure};

/// [`DLManagedTensorVersioned`], or [`DLManagedTensor`] from before DLPack 1.0. This trait is sealed.
pub trait ManagedTensor: Managed {}
impl<M: Managed> ManagedTensor for M {}

/// What the legacy and the versioned structure have in common.
pub trait Managed: Sized {
    /// Whether it can mark a tensor read-only.
    const HAS_FLAGS: bool;

    fn new(tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self;
    fn tensor(&self) -> &DLTensor;
    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)>;
    /// Fails if the rest of the structure cannot be read.
    fn flags(&self) -> Result<u64>;
    fn set_manager(&mut self, manager: *mut c_void);
}

impl Managed for DLManagedTensor {
    const HAS_FLAGS: bool = false;

    fn new(dl_tensor: DLTensor, _: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        Self { dl_tensor, manager_ctx: ptr::null_mut(), deleter: Some(deleter) }
    }

    fn tensor(&self) -> &DLTensor {
        &self.dl_tensor
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }

    fn flags(&self) -> Result<u64> {
        Ok(0)
    }

    fn set_manager(&mut self, manager: *mut c_void) {
        self.manager_ctx = manager;
    }
}

impl Managed for DLManagedTensorVersioned {
    const HAS_FLAGS: bool = true;

    fn new(dl_tensor: DLTensor, flags: u64, deleter: unsafe extern "C" fn(*mut Self)) -> Self {
        let version = DLPackVersion { major: DLPACK_MAJOR_VERSION, minor: DLPACK_MINOR_VERSION };
        Self { version, manager_ctx: ptr::null_mut(), deleter: Some(deleter), flags, dl_tensor }
    }

    fn tensor(&self) -> &DLTensor {
        &self.dl_tensor
    }

    fn deleter(&self) -> Option<unsafe extern "C" fn(*mut Self)> {
        self.deleter
    }

    fn flags(&self) -> Result<u64> {
        let DLPackVersion { major, minor } = self.version;
        ensure!(
            major == DLPACK_MAJOR_VERSION,
            UNSUPPORTED,
            "expected DLPack 1.x, got {major}.{minor}"
        );
        Ok(self.flags)
    }

    fn set_manager(&mut self, manager: *mut c_void) {
        self.manager_ctx = manager;
    }
}
