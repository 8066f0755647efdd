//! The C functions that kernels and C programs call, in both of TVM's generations.
//!
//! Every function here has one contract: its caller is C code that follows TVM's header for it.
//! Pointers may be null, which is an error, but are otherwise valid. Parameter types carry that
//! contract (see [`pointers`]), so most bodies need no `unsafe`.
//!
//! Nothing here is exported by name. The loader hands libraries these functions' addresses, and
//! [`export_c_symbols!`](crate::export_c_symbols) names them in the programs that need that.
#![allow(non_snake_case, missing_docs, reason = "names and meanings are TVM's; see the C headers")]

pub(crate) mod backend;
pub(crate) mod classic;
pub(crate) mod ffi;
pub(crate) mod lookup;
pub(crate) mod pointers;
mod streams;
pub(crate) mod symbols;
