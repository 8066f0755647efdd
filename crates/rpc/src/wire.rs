//! The values inside packets. TVM's two generations write them differently, and do not say which.

use std::io::Read;

use packrt::{Device, DeviceKind, Error, ErrorKind, Result};

pub(crate) const MOST_ARGUMENTS: usize = 1 << 16;
pub(crate) const MOST_AXES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Dialect {
    /// A list has all its type codes first.
    Classic = 1,
    /// Each value follows its own type index.
    Ffi = 2,
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::VALUE, message)
}

/// DLPack's code, bits and lanes, as yet unchecked.
pub(crate) type RawDataType = [u8; 4];

#[derive(Clone, Debug)]
pub(crate) struct TensorView {
    /// The handle of its memory.
    pub(crate) data: u64,
    pub(crate) device: Device,
    pub(crate) dtype: RawDataType,
    pub(crate) shape: Vec<usize>,
    pub(crate) byte_offset: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Item<'a> {
    None,
    Int(i64),
    Bool(bool),
    Float(f64),
    Pointer(u64),
    DataType(RawDataType),
    Device(Device),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Tensor(TensorView),
    /// The handle of a function, a module or another object. Only clients send these.
    Object(u64),
}

/// What an item is, and its number in each dialect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    None,
    Int,
    Bool,
    Float,
    Pointer,
    DataType,
    Device,
    Text,
    Bytes,
    Tensor,
    Function,
    Module,
    /// It is followed by a number that says whether it is text, bytes or a handle.
    Object,
}

const KINDS: [(Kind, i32, i32); 13] = [
    (Kind::None, 4, 0),
    (Kind::Int, 0, 1),
    (Kind::Bool, 15, 2),
    (Kind::Float, 2, 3),
    (Kind::Pointer, 3, 4),
    (Kind::DataType, 5, 5),
    (Kind::Device, 6, 6),
    (Kind::Tensor, 7, 7),
    (Kind::Text, 11, 8),
    (Kind::Bytes, 12, 9),
    (Kind::Function, 10, 68),
    (Kind::Module, 9, 73),
    (Kind::Object, 8, 64),
];
const FFI_STRING: i32 = 65;
const FFI_BYTES: i32 = 66;

impl Dialect {
    pub(crate) fn number(self, kind: Kind) -> i32 {
        let (_, classic, ffi) =
            KINDS.into_iter().find(|(known, ..)| *known == kind).expect("all are listed");
        if self == Self::Classic { classic } else { ffi }
    }

    fn kind(self, number: i32) -> Result<Kind> {
        let listed =
            KINDS.into_iter().map(|(kind, ..)| kind).find(|kind| self.number(*kind) == number);
        // Small strings, and every type of object, have numbers of their own.
        let other = (self == Self::Ffi && matches!(number, 11 | 12 | 64..)).then_some(Kind::Object);
        listed
            .or(other)
            .ok_or_else(|| invalid(format!("expected the type of a value, got {number}")))
    }
}

pub(crate) fn array<const N: usize>(source: &mut impl Read) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    source
        .read_exact(&mut bytes)
        .map_err(|cause| invalid("the packet ends early").with_source(cause))?;
    Ok(bytes)
}

pub(crate) fn word(source: &mut impl Read) -> Result<u64> {
    array(source).map(u64::from_le_bytes)
}

pub(crate) fn number(source: &mut impl Read) -> Result<i32> {
    array(source).map(i32::from_le_bytes)
}

fn count(source: &mut impl Read, limit: usize, what: &str) -> Result<usize> {
    let given = number(source)?;
    let checked = usize::try_from(given).ok().filter(|count| *count <= limit);
    checked.ok_or_else(|| invalid(format!("expected at most {limit} {what}, got {given}")))
}

fn device(source: &mut impl Read) -> Result<Device> {
    Ok(Device::new(DeviceKind::from_code(number(source)?), number(source)? as u32))
}

pub(crate) fn tensor(source: &mut impl Read) -> Result<TensorView> {
    let (data, device, rank) = (word(source)?, device(source)?, count(source, MOST_AXES, "axes")?);
    let dtype = array(source)?;
    let shape =
        (0..rank).map(|_| word(source).map(|extent| extent as usize)).collect::<Result<_>>()?;
    Ok(TensorView { data, device, dtype, shape, byte_offset: word(source)? as usize })
}

/// A length, and that many bytes.
pub(crate) fn text<'a>(source: &mut &'a [u8]) -> Result<&'a [u8]> {
    let (len, left) = (word(source)?, source.len());
    source
        .split_off(..len as usize)
        .ok_or_else(|| invalid(format!("expected a string of {len} bytes, found {left}")))
}

/// The list that fills the rest of a packet.
pub(crate) fn items(mut source: &[u8], dialect: Dialect) -> Result<Vec<Item<'_>>> {
    let source = &mut source;
    let count = count(source, MOST_ARGUMENTS, "values")?;
    let ahead = (0..if dialect == Dialect::Classic { count } else { 0 }).map(|_| number(source));
    let mut ahead = ahead.collect::<Result<Vec<_>>>()?.into_iter();
    let next = |_| {
        let kind = dialect.kind(ahead.next().map_or_else(|| number(source), Ok)?)?;
        item(kind, dialect, source)
    };
    let items = (0..count).map(next).collect::<Result<_>>()?;
    match source.len() {
        0 => Ok(items),
        left => Err(invalid(format!("expected the packet to end, found {left} more bytes"))),
    }
}

fn item<'a>(kind: Kind, dialect: Dialect, source: &mut &'a [u8]) -> Result<Item<'a>> {
    Ok(match kind {
        Kind::None => Item::None,
        Kind::Int => Item::Int(word(source)? as i64),
        Kind::Bool => Item::Bool(word(source)? != 0),
        Kind::Float => Item::Float(f64::from_bits(word(source)?)),
        Kind::Pointer => Item::Pointer(word(source)?),
        Kind::DataType => Item::DataType((word(source)? as u32).to_le_bytes()),
        Kind::Device => Item::Device(device(source)?),
        Kind::Text => Item::Text(text(source)?),
        Kind::Bytes => Item::Bytes(text(source)?),
        Kind::Tensor => Item::Tensor(tensor(source)?),
        Kind::Function | Kind::Module => Item::Object(word(source)?),
        Kind::Object => match (dialect, number(source)?) {
            (Dialect::Ffi, FFI_STRING) => Item::Text(text(source)?),
            (Dialect::Ffi, FFI_BYTES) => Item::Bytes(text(source)?),
            _ => Item::Object(word(source)?),
        },
    })
}

/// What a call's answer starts with, to say what its result is.
pub(crate) fn result_number(kind: Kind, dialect: Dialect) -> i32 {
    match (kind, dialect) {
        (Kind::Tensor, Dialect::Classic) => 13,
        (Kind::Tensor, Dialect::Ffi) => 70,
        (Kind::Text, Dialect::Ffi) => FFI_STRING,
        (Kind::Bytes, Dialect::Ffi) => FFI_BYTES,
        _ => dialect.number(kind),
    }
}

impl Item<'_> {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::None => Kind::None,
            Self::Int(_) => Kind::Int,
            Self::Bool(_) => Kind::Bool,
            Self::Float(_) => Kind::Float,
            Self::Pointer(_) | Self::Object(_) => Kind::Pointer,
            Self::DataType(_) => Kind::DataType,
            Self::Device(_) => Kind::Device,
            Self::Text(_) => Kind::Text,
            Self::Bytes(_) => Kind::Bytes,
            Self::Tensor(_) => Kind::Tensor,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        let device = |device: &Device| {
            u64::from(device.kind().code() as u32) | u64::from(device.index()) << 32
        };
        let mut word = |word: u64| out.extend(word.to_le_bytes());
        match self {
            Self::None => {}
            Self::Int(number) => word(*number as u64),
            Self::Bool(flag) => word((*flag).into()),
            Self::Float(number) => word(number.to_bits()),
            Self::Pointer(handle) | Self::Object(handle) => word(*handle),
            Self::DataType(dtype) => word(u32::from_le_bytes(*dtype).into()),
            Self::Device(place) => word(device(place)),
            Self::Text(bytes) | Self::Bytes(bytes) => {
                word(bytes.len() as u64);
                out.extend_from_slice(bytes);
            }
            Self::Tensor(TensorView { data, device: place, dtype, shape, byte_offset }) => {
                let rank_and_type =
                    shape.len() as u64 | u64::from(u32::from_le_bytes(*dtype)) << 32;
                let extents = shape.iter().chain([byte_offset]).map(|size| *size as u64);
                [*data, device(place), rank_and_type].into_iter().chain(extents).for_each(word);
            }
        }
    }
}

/// A whole packet: its length, its code, and a list.
pub(crate) fn packet(code: i32, items: &[Item<'_>], dialect: Dialect) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    out.extend(
        [[0; 4], [0; 4], code.to_le_bytes(), (items.len() as i32).to_le_bytes()].as_flattened(),
    );
    let number = |item: &Item<'_>| dialect.number(item.kind()).to_le_bytes();
    if dialect == Dialect::Classic {
        out.extend(items.iter().flat_map(number));
    }
    for item in items {
        if dialect == Dialect::Ffi {
            out.extend(number(item));
        }
        item.write(&mut out);
    }
    let len = out.len() as u64 - 8;
    out[..8].copy_from_slice(&len.to_le_bytes());
    out
}

/// What a packet asks for or answers.
pub(crate) mod code {
    pub(crate) const SHUT_DOWN: i32 = 1;
    pub(crate) const START: i32 = 2;
    pub(crate) const CALL: i32 = 3;
    pub(crate) const RETURN: i32 = 4;
    pub(crate) const EXCEPTION: i32 = 5;
    pub(crate) const COPY_OUT: i32 = 6;
    pub(crate) const COPY_IN: i32 = 7;
    pub(crate) const COPIED: i32 = 8;
    pub(crate) const GET_GLOBAL: i32 = 9;
    pub(crate) const FREE_HANDLE: i32 = 10;
    pub(crate) const SET_DEVICE: i32 = 11;
    pub(crate) const GET_ATTRIBUTE: i32 = 12;
    pub(crate) const ALLOCATE: i32 = 13;
    pub(crate) const FREE: i32 = 14;
    pub(crate) const SYNCHRONIZE: i32 = 15;
    pub(crate) const COPY_WITHIN: i32 = 16;
    pub(crate) const ALLOCATE_IN_SCOPE: i32 = 17;
    pub(crate) const CREATE_STREAM: i32 = 18;
    pub(crate) const FREE_STREAM: i32 = 19;
    pub(crate) const SET_STREAM: i32 = 20;
    pub(crate) const GET_STREAM: i32 = 21;
}
