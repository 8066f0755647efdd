/// TVM's two incompatible families of formats and calling conventions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Generation {
    /// 0.8 to 0.20.
    Classic,
    /// Built on tvm-ffi.
    Ffi,
}
