use half::{bf16, f16};
use num_complex::Complex;

use super::DataType;

/// A Rust type that tensors can hold. This trait is sealed.
pub trait Element: sealed::Element + Copy + Send + Sync + 'static {
    /// The data type of a tensor of these.
    const DTYPE: DataType;
}

mod sealed {
    pub trait Element: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
        /// The element that any stored bit pattern stands for.
        fn from_stored(bits: Self::Bits) -> Self;
    }
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),* $(,)?) => {$(
        impl Element for $rust {
            const DTYPE: DataType = DataType::$dtype;
        }

        impl sealed::Element for $rust {
            #[inline]
            fn from_stored(bits: Self) -> Self {
                bits
            }
        }
    )*};
}

elements! {
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    Complex<f32> => COMPLEX64, Complex<f64> => COMPLEX128,
}

impl Element for bool {
    const DTYPE: DataType = DataType::BOOL;
}

impl sealed::Element for bool {
    #[inline]
    fn from_stored(bits: u8) -> Self {
        bits != 0
    }
}
