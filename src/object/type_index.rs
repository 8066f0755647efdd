//! The numbers that tag values and objects. All below [`STORAGE`] are fixed by tvm-ffi.

pub(crate) const NONE: i32 = 0;
pub(crate) const INT: i32 = 1;
pub(crate) const BOOL: i32 = 2;
pub(crate) const FLOAT: i32 = 3;
pub(crate) const POINTER: i32 = 4;
pub(crate) const DATA_TYPE: i32 = 5;
pub(crate) const DEVICE: i32 = 6;
pub(crate) const TENSOR_POINTER: i32 = 7;
pub(crate) const C_STRING: i32 = 8;
pub(crate) const BYTES_POINTER: i32 = 9;
pub(crate) const MOVABLE_OBJECT: i32 = 10;
pub(crate) const SMALL_STRING: i32 = 11;
pub(crate) const SMALL_BYTES: i32 = 12;

pub(crate) const OBJECT: i32 = 64;
pub(crate) const STRING: i32 = 65;
pub(crate) const BYTES: i32 = 66;
pub(crate) const ERROR: i32 = 67;
pub(crate) const FUNCTION: i32 = 68;
pub(crate) const SHAPE: i32 = 69;
pub(crate) const TENSOR: i32 = 70;
pub(crate) const ARRAY: i32 = 71;
pub(crate) const MAP: i32 = 72;
pub(crate) const MODULE: i32 = 73;
pub(crate) const OPAQUE: i32 = 74;
pub(crate) const LIST: i32 = 75;
pub(crate) const DICT: i32 = 76;
pub(crate) const BIG_INTEGER: i32 = 78;

pub(crate) const STORAGE: i32 = 128;
/// Wraps an object that has the classic header.
pub(crate) const CLASSIC_OBJECT: i32 = 129;
pub(crate) const FIRST_REGISTERED: i32 = 130;

/// The key of every type that exists from the start.
pub(crate) const BUILT_IN: [(i32, &str); 30] = [
    (NONE, "None"),
    (INT, "int"),
    (BOOL, "bool"),
    (FLOAT, "float"),
    (POINTER, "void*"),
    (DATA_TYPE, "DataType"),
    (DEVICE, "Device"),
    (TENSOR_POINTER, "DLTensor*"),
    (C_STRING, "const char*"),
    (BYTES_POINTER, "TVMFFIByteArray*"),
    (MOVABLE_OBJECT, "ObjectRValueRef"),
    (SMALL_STRING, "ffi.SmallStr"),
    (SMALL_BYTES, "ffi.SmallBytes"),
    (13, "ffi.Unchanged"),
    (OBJECT, "ffi.Object"),
    (STRING, "ffi.String"),
    (BYTES, "ffi.Bytes"),
    (ERROR, "ffi.Error"),
    (FUNCTION, "ffi.Function"),
    (SHAPE, "ffi.Shape"),
    (TENSOR, "ffi.Tensor"),
    (ARRAY, "ffi.Array"),
    (MAP, "ffi.Map"),
    (MODULE, "ffi.Module"),
    (OPAQUE, "ffi.OpaquePyObject"),
    (LIST, "ffi.List"),
    (DICT, "ffi.Dict"),
    (BIG_INTEGER, "ffi.BigInt"),
    (STORAGE, "packrt.Storage"),
    (CLASSIC_OBJECT, "packrt.ClassicObject"),
];
