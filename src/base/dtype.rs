use std::fmt;
use std::str::FromStr;

use dlpack_rs::ffi::DLDataTypeCode as dl;

use super::{Error, Result, ensure, error};

/// The type of a tensor's elements, with DLPack's layout and codes.
///
/// Types without a constant here are parsed from TVM's names:
///
/// ```
/// # use packrt::DataType;
/// let fp8: DataType = "float8_e4m3fn".parse()?;
/// assert_eq!((fp8.code(), fp8.bits(), fp8.lanes()), (10, 8, 1));
/// assert_eq!("float32x4".parse::<DataType>()?.to_string(), "float32x4");
/// # Ok::<(), packrt::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// A type code's name, and its width if the name fixes it.
const CODES: [(&str, Option<u8>); 19] = [
    ("int", None),
    ("uint", None),
    ("float", None),
    ("handle", None),
    ("bfloat", None),
    ("complex", None),
    ("bool", None),
    ("float8_e3m4", Some(8)),
    ("float8_e4m3", Some(8)),
    ("float8_e4m3b11fnuz", Some(8)),
    ("float8_e4m3fn", Some(8)),
    ("float8_e4m3fnuz", Some(8)),
    ("float8_e5m2", Some(8)),
    ("float8_e5m2fnuz", Some(8)),
    ("float8_e8m0fnu", Some(8)),
    ("float6_e2m3fn", Some(6)),
    ("float6_e3m2fn", Some(6)),
    ("float4_e2m1fn", Some(4)),
    ("bcomplex", None),
];

macro_rules! scalar_types {
    ($($name:ident = $text:literal ($code:expr, $bits:expr);)*) => {$(
        #[doc = concat!("`", $text, "`")]
        pub const $name: Self = Self::unchecked($code as u8, $bits, 1);
    )*};
}

impl DataType {
    pub(crate) const CODE_INT: u8 = dl::kDLInt as u8;
    pub(crate) const CODE_UINT: u8 = dl::kDLUInt as u8;
    pub(crate) const CODE_HANDLE: u8 = dl::kDLOpaqueHandle as u8;
    pub(crate) const CODE_BOOL: u8 = dl::kDLBool as u8;

    scalar_types! {
        I8 = "int8" (dl::kDLInt, 8);
        I16 = "int16" (dl::kDLInt, 16);
        I32 = "int32" (dl::kDLInt, 32);
        I64 = "int64" (dl::kDLInt, 64);
        U8 = "uint8" (dl::kDLUInt, 8);
        U16 = "uint16" (dl::kDLUInt, 16);
        U32 = "uint32" (dl::kDLUInt, 32);
        U64 = "uint64" (dl::kDLUInt, 64);
        F16 = "float16" (dl::kDLFloat, 16);
        F32 = "float32" (dl::kDLFloat, 32);
        F64 = "float64" (dl::kDLFloat, 64);
        HANDLE = "handle" (dl::kDLOpaqueHandle, 64);
        BF16 = "bfloat16" (dl::kDLBfloat, 16);
        COMPLEX64 = "complex64" (dl::kDLComplex, 64);
        COMPLEX128 = "complex128" (dl::kDLComplex, 128);
        BOOL = "bool" (dl::kDLBool, 8);
    }

    /// TVM's "any type", which no tensor has.
    pub(crate) const VOID: Self = Self::unchecked(Self::CODE_HANDLE, 0, 0);

    /// The 128 bytes of a `CUtensorMap`, as a kernel's parameter.
    pub(crate) const TENSOR_MAP: Self = Self::unchecked(Self::CODE_HANDLE, 64, 16);

    /// How TVM wrote `bool` before tvm-ffi: one unsigned bit, stored in a byte.
    pub(crate) const CLASSIC_BOOL: Self = Self::unchecked(Self::CODE_UINT, 1, 1);

    /// The type with DLPack's `code`, `bits` in each lane, and `lanes` in each element.
    ///
    /// # Errors
    /// If DLPack has no such code, or the code does not come in that width.
    pub fn new(code: u8, bits: u8, lanes: u16) -> Result<Self> {
        Self::unchecked(code, bits, lanes).checked()
    }

    pub(crate) const fn unchecked(code: u8, bits: u8, lanes: u16) -> Self {
        Self { code, bits, lanes }
    }

    /// Validates a type that came from C or from a file.
    #[inline]
    pub(crate) fn checked(self) -> Result<Self> {
        let Self { code, bits, lanes } = self;
        let valid = CODES.get(usize::from(code)).is_some_and(|(_, fixed)| match fixed {
            Some(width) => *width == bits,
            None => bits > 0,
        });
        ensure!(
            valid && lanes > 0,
            VALUE,
            "expected a DLPack data type, got code {code} with {bits} bits and {lanes} lanes"
        );
        Ok(self)
    }

    /// Codes that classic TVM gave its narrow floats, before DLPack gave them to other types.
    const CLASSIC_CODES: [(u8, u8); 3] = [
        (6, dl::kDLFloat8_e4m3fn as u8),
        (7, dl::kDLFloat8_e5m2 as u8),
        (8, dl::kDLFloat4_e2m1fn as u8),
    ];

    /// Like [`new`](Self::new), from classic TVM's numbers. Those differ for bool and for 8-bit floats.
    ///
    /// # Errors
    /// As for [`new`](Self::new).
    pub fn from_classic(code: u8, bits: u8, lanes: u16) -> Result<Self> {
        Self::unchecked(code, bits, lanes).out_of_classic().checked()
    }

    /// The code, bits and lanes by which classic TVM knows this type.
    pub fn to_classic(self) -> (u8, u8, u16) {
        let Self { code, bits, lanes } = self.into_classic();
        (code, bits, lanes)
    }

    /// From the wide integers in which classic TVM passes a type.
    pub(crate) fn from_classic_numbers(code: i64, bits: i64, lanes: i64) -> Result<Self> {
        match (code.try_into(), bits.try_into(), lanes.try_into()) {
            (Ok(code), Ok(bits), Ok(lanes)) => Self::from_classic(code, bits, lanes),
            _ => Err(error!(
                VALUE,
                "expected a data type, got code {code} with {bits} bits and {lanes} lanes"
            )),
        }
    }

    /// The type that classic TVM means by these numbers.
    #[inline]
    pub(crate) fn out_of_classic(self) -> Self {
        if self.code < Self::CODE_BOOL && self.bits != 1 {
            return self;
        }
        match Self::CLASSIC_CODES.iter().find(|(classic, _)| *classic == self.code) {
            Some(&(_, code)) => Self { code, ..self },
            None if (self.code, self.bits) == (Self::CODE_UINT, 1) => {
                Self { lanes: self.lanes, ..Self::BOOL }
            }
            None => self,
        }
    }

    /// The numbers that classic TVM uses for this type.
    #[inline]
    pub(crate) fn into_classic(self) -> Self {
        if self.code < Self::CODE_BOOL {
            return self;
        }
        match Self::CLASSIC_CODES.iter().find(|(_, code)| *code == self.code) {
            Some(&(code, _)) => Self { code, ..self },
            None if self.code == Self::CODE_BOOL => {
                Self { lanes: self.lanes, ..Self::CLASSIC_BOOL }
            }
            None => self,
        }
    }

    /// DLPack's type code: 0 for signed integers, 1 for unsigned ones, 2 for floats, and so on.
    pub const fn code(self) -> u8 {
        self.code
    }

    /// Bits in one lane.
    pub const fn bits(self) -> u8 {
        self.bits
    }

    /// Lanes in one element: 1 unless this is a vector type.
    pub const fn lanes(self) -> u16 {
        self.lanes
    }

    /// Bytes in one element, or `None` if elements are packed across byte boundaries.
    #[inline]
    pub const fn item_size(self) -> Option<usize> {
        let bits = self.item_bits();
        if bits.is_multiple_of(8) { Some(bits / 8) } else { None }
    }

    #[inline]
    pub(crate) const fn item_bits(self) -> usize {
        self.bits as usize * self.lanes as usize
    }

    /// Bytes that `count` packed elements take, unless that overflows.
    #[inline]
    pub(crate) fn size_of(self, count: usize) -> Option<usize> {
        count.checked_mul(self.item_bits()).map(|bits| bits.div_ceil(8))
    }

    /// The width that a bare name such as `float` implies.
    fn default_bits(code: u8) -> u8 {
        match dl::Type::from(code) {
            dl::kDLOpaqueHandle | dl::kDLComplex => 64,
            dl::kDLBfloat => 16,
            dl::kDLBool => 8,
            _ => CODES[usize::from(code)].1.unwrap_or(32),
        }
    }

    fn parse_as(code: u8, suffix: &str) -> Option<Self> {
        let number = |text: &str| {
            text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse::<u16>().ok())?
        };
        let (bits, lanes) = match suffix.split_once('x') {
            Some((bits, lanes)) => (bits, number(lanes)?),
            None => (suffix, 1),
        };
        let bits = match (bits, CODES[usize::from(code)].1) {
            // PyTorch writes `float4_e2m1fn_x2`.
            ("", _) | ("_", Some(_)) => Self::default_bits(code),
            (_, Some(_)) => return None,
            (digits, None) => number(digits)?.try_into().ok()?,
        };
        Self::new(code, bits, lanes).ok()
    }
}

impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = match text {
            // Classic TVM's names.
            "e4m3_float8" => "float8_e4m3fn",
            "e5m2_float8" => "float8_e5m2",
            other => other,
        };
        (0..)
            .zip(CODES)
            .find_map(|(code, (name, _))| Self::parse_as(code, text.strip_prefix(name)?))
            .ok_or_else(|| {
                error!(VALUE, "expected a data type such as float32, int8 or bool, got {text:?}")
            })
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, bits, lanes } = *self;
        let Some((name, fixed)) = CODES.get(usize::from(code)) else {
            return write!(f, "unknown(code {code}, {bits} bits, {lanes} lanes)");
        };
        if *self == Self::VOID {
            return f.write_str("void");
        }
        f.write_str(name)?;
        let implied = matches!(code, Self::CODE_BOOL | Self::CODE_HANDLE);
        if fixed.is_none() && !(implied && bits == Self::default_bits(code)) {
            write!(f, "{bits}")?;
        }
        if lanes != 1 {
            write!(f, "x{lanes}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
