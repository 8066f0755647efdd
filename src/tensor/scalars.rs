//! Elements whose type is only known at run time.

use std::cmp::Ordering;
use std::fmt;

use half::{bf16, f16};

use super::TensorRef;
use crate::base::{DataType, Result, error};

/// One element, widened without loss.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Scalar {
    Bool(bool),
    Int(i64),
    Uint(u64),
    /// Any float of up to 32 bits.
    Single(f32),
    Double(f64),
    Complex(f64, f64),
}

type Decode = fn(&[u8]) -> Scalar;

impl Scalar {
    /// The function that reads one element's bytes, if `dtype` has a Rust counterpart.
    pub(crate) fn decoder(dtype: DataType) -> Option<Decode> {
        use bytemuck::pod_read_unaligned as read;
        Some(match dtype {
            DataType::BOOL => |bytes| Self::Bool(bytes[0] != 0),
            DataType::I8 => |bytes| Self::Int(read::<i8>(bytes).into()),
            DataType::I16 => |bytes| Self::Int(read::<i16>(bytes).into()),
            DataType::I32 => |bytes| Self::Int(read::<i32>(bytes).into()),
            DataType::I64 => |bytes| Self::Int(read(bytes)),
            DataType::U8 => |bytes| Self::Uint(bytes[0].into()),
            DataType::U16 => |bytes| Self::Uint(read::<u16>(bytes).into()),
            DataType::U32 => |bytes| Self::Uint(read::<u32>(bytes).into()),
            DataType::U64 => |bytes| Self::Uint(read(bytes)),
            DataType::F16 => |bytes| Self::Single(read::<f16>(bytes).into()),
            DataType::BF16 => |bytes| Self::Single(read::<bf16>(bytes).into()),
            DataType::F32 => |bytes| Self::Single(read(bytes)),
            DataType::F64 => |bytes| Self::Double(read(bytes)),
            DataType::COMPLEX64 => |bytes| {
                Self::Complex(read::<f32>(&bytes[..4]).into(), read::<f32>(&bytes[4..]).into())
            },
            DataType::COMPLEX128 => |bytes| Self::Complex(read(&bytes[..8]), read(&bytes[8..])),
            _ => return None,
        })
    }

    pub(crate) fn is_zero(self) -> bool {
        match self {
            Self::Bool(flag) => !flag,
            Self::Int(number) => number == 0,
            Self::Uint(number) => number == 0,
            Self::Single(number) => number == 0.0,
            Self::Double(number) => number == 0.0,
            Self::Complex(real, imaginary) => real == 0.0 && imaginary == 0.0,
        }
    }

    pub(crate) fn as_integer(self) -> Option<i64> {
        match self {
            Self::Bool(flag) => Some(flag.into()),
            Self::Int(number) => Some(number),
            Self::Uint(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// NumPy's order for elements of one type: NaNs are equal to each other, and last.
    #[inline]
    pub(crate) fn order(&self, other: &Self) -> Ordering {
        let is_nan = |scalar: &Self| match *scalar {
            Self::Single(number) => number.is_nan(),
            Self::Double(number) => number.is_nan(),
            Self::Complex(real, imaginary) => real.is_nan() || imaginary.is_nan(),
            _ => false,
        };
        match (is_nan(self), is_nan(other)) {
            (false, false) => self.partial_cmp(other).unwrap_or(Ordering::Equal),
            (a, b) => a.cmp(&b),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Uint(number) => write!(f, "{number}"),
            Self::Single(number) => write!(f, "{number:?}"),
            Self::Double(number) => write!(f, "{number:?}"),
            Self::Complex(real, imaginary) => write!(f, "{real:?}{imaginary:+?}i"),
        }
    }
}

impl TensorRef<'_> {
    /// The packed bytes, and the elements that they stand for.
    pub(crate) fn decode(self) -> Result<(Vec<u8>, Vec<Scalar>)> {
        let dtype = self.dtype();
        let decode = Scalar::decoder(dtype)
            .ok_or_else(|| error!(UNSUPPORTED, "expected a number or bool tensor, got {dtype}"))?;
        let bytes = self.to_bytes()?;
        let (mut scalars, len) = (Vec::new(), self.len());
        let exhausted = |_| error!(OUT_OF_MEMORY, "cannot allocate {len} scalars on cpu");
        scalars.try_reserve_exact(len).map_err(exhausted)?;
        scalars.extend(bytes.chunks_exact(dtype.item_bits() / 8).map(decode));
        Ok((bytes, scalars))
    }
}

#[cfg(feature = "relay-vm")]
impl TensorRef<'_> {
    /// The elements of a shape, a size or a condition. On the host, this allocates nothing.
    pub(crate) fn integers(self) -> Result<super::layout::Dims<i64>> {
        let (dtype, len) = (self.dtype(), self.len());
        let refuse = || error!(TYPE, "expected a few integers, got {dtype}{:?}", self.shape());
        let decode = Scalar::decoder(dtype)
            .filter(|_| len <= crate::base::limits::RANK)
            .ok_or_else(refuse)?;
        let read = |bytes: &[u8]| {
            bytes
                .chunks(usize::from(dtype.bits() / 8))
                .map(|item| decode(item).as_integer())
                .collect::<Option<_>>()
                .ok_or_else(refuse)
        };
        if !self.device().is_host() || !self.is_contiguous() || len == 0 {
            return read(&self.to_bytes()?);
        }
        let _claim = self.claim(super::Use::CopyOut)?;
        // SAFETY: the elements lie in a row in the host's memory, and the claim keeps writers away.
        read(unsafe {
            std::slice::from_raw_parts(self.address().pointer().cast(), self.byte_len())
        })
    }
}
