//! Conversions to and from the plain types of `dlpack-rs`.

use dlpack_rs::ffi::{DLDataType, DLDevice, DLTensor};

use super::{DataType, Device, Error, Result};

impl From<Device> for DLDevice {
    #[inline]
    fn from(device: Device) -> Self {
        Self { device_type: device.kind().code() as _, device_id: device.index() as i32 }
    }
}

impl From<DLDevice> for Device {
    #[inline]
    fn from(device: DLDevice) -> Self {
        Self::from_c(device.device_type as i32, device.device_id)
    }
}

impl From<DataType> for DLDataType {
    #[inline]
    fn from(dtype: DataType) -> Self {
        Self { code: dtype.code(), bits: dtype.bits(), lanes: dtype.lanes() }
    }
}

impl TryFrom<DLDataType> for DataType {
    type Error = Error;

    fn try_from(dtype: DLDataType) -> Result<Self> {
        Self::new(dtype.code, dtype.bits, dtype.lanes)
    }
}

/// A `DLTensor` in this crate's terms.
pub(crate) trait Description {
    fn device(&self) -> Device;
    /// As stated, which may be invalid, or in classic TVM's codes.
    fn dtype(&self) -> DataType;
    fn with_dtype(&self, dtype: DataType) -> Self;
    /// Whether every field is the same.
    fn is_identical(&self, other: &Self) -> bool;
}

impl Description for DLTensor {
    #[inline(always)]
    fn device(&self) -> Device {
        self.device.into()
    }

    #[inline(always)]
    fn dtype(&self) -> DataType {
        DataType::unchecked(self.dtype.code, self.dtype.bits, self.dtype.lanes)
    }

    #[inline(always)]
    fn with_dtype(&self, dtype: DataType) -> Self {
        Self { dtype: dtype.into(), ..*self }
    }

    #[inline]
    fn is_identical(&self, other: &Self) -> bool {
        let fields = |of: &Self| {
            (of.data, of.device(), of.ndim, of.dtype(), of.shape, of.strides, of.byte_offset)
        };
        fields(self) == fields(other)
    }
}
