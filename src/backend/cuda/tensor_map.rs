//! The descriptions by which Hopper's copy engine moves tiles of a tensor.

use std::ffi::{c_int, c_void};

use super::device::Cuda;
use super::sys;
use crate::backend::cuda_family::Vendor;
use crate::base::{Context, DataType, Device, Result, ensure, fail};

/// The arguments of `cuTensorMapEncodeTiled`. Axes go from the innermost outwards.
#[derive(Debug)]
pub(crate) struct Tiling {
    pub(crate) dtype: DataType,
    /// The driver's number for the element type, where that does not follow from `dtype`.
    pub(crate) element: Option<c_int>,
    pub(crate) data: *mut c_void,
    pub(crate) shape: Vec<u64>,
    /// In bytes, for every axis but the first.
    pub(crate) strides: Vec<u64>,
    pub(crate) tile: Vec<u32>,
    pub(crate) steps: Vec<u32>,
    /// The driver's numbers for the interleaving, the swizzle, the L2 promotion and the fill.
    pub(crate) modes: [c_int; 4],
}

impl Tiling {
    fn element_type(&self) -> Result<c_int> {
        let dtype = self.dtype;
        Ok(match (self.element, dtype) {
            (Some(sys::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32), DataType::F32) => {
                sys::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
            }
            (Some(other), _) => {
                fail!(VALUE, "expected float32 to be read as tfloat32, got {dtype} as type {other}")
            }
            (_, DataType::U16 | DataType::I16) => sys::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            (_, DataType::U32) => sys::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            (_, DataType::I32) => sys::CU_TENSOR_MAP_DATA_TYPE_INT32,
            (_, DataType::U64) => sys::CU_TENSOR_MAP_DATA_TYPE_UINT64,
            (_, DataType::I64) => sys::CU_TENSOR_MAP_DATA_TYPE_INT64,
            (_, DataType::F16) => sys::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            (_, DataType::F32) => sys::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            (_, DataType::F64) => sys::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
            (_, DataType::BF16) => sys::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            _ if (dtype.bits(), dtype.lanes()) == (8, 1) => sys::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            _ if dtype == "float4_e2m1fn".parse()? => sys::CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B,
            _ => fail!(UNSUPPORTED, "a tensor map cannot have {dtype} elements"),
        })
    }

    /// Writes the tensor map.
    ///
    /// # Safety
    /// `map` is null or has room for 128 bytes.
    pub(crate) unsafe fn encode(&self, device: Device, map: *mut c_void) -> Result<()> {
        let Self { data, shape, strides, tile, steps, modes: [a, b, c, d], .. } = self;
        let (cuda, element, rank) = (Cuda::of(device)?, self.element_type()?, shape.len());
        let (name, architecture) = (&cuda.info.name, &cuda.info.architecture);
        ensure!(
            cuda.capability >= 90,
            UNSUPPORTED,
            "a tensor map needs compute capability 9.0, but {name} has {architecture}"
        );
        ensure!(
            !map.is_null() && map.addr().is_multiple_of(64),
            VALUE,
            "expected room for the map that is aligned to 64 bytes, got {map:?}"
        );
        assert_eq!([strides.len() + 1, tile.len(), steps.len()], [rank; 3]);
        let calls = cuda.driver.tensor_maps.as_ref().map_err(Clone::clone)?;
        let (shape, strides, tile, steps) =
            (shape.as_ptr(), strides.as_ptr(), tile.as_ptr(), steps.as_ptr());
        // SAFETY: `map` has room and is aligned, and the lists are as long as `rank` implies.
        cuda.with(|_| unsafe {
            calls.encode_tiled(
                map,
                element,
                rank as u32,
                *data,
                shape,
                strides,
                tile,
                steps,
                *a,
                *b,
                *c,
                *d,
            )
        })
        .context(|| format!("encoding {self:?}"))
    }
}
