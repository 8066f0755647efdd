//! Model checking. The library's own source files are compiled here with shuttle's primitives, which
//! explores the orders in which threads can run. Memory is sequentially consistent in this model.
#![cfg(test)]
#![allow(dead_code, unused_imports, reason = "the borrowed files have more than is checked")]

mod parallel;
mod tensor;
mod workspace;

use base::{Error, ErrorKind};

#[path = "../../../../src/base"]
mod base {
    mod error;
    pub(crate) use error::{Error, ErrorKind, Result, catch_panic, ensure, error, fail};

    pub(crate) mod fork {
        pub(crate) fn generation() -> u32 {
            0
        }
    }
}

mod object {
    pub(crate) type Ref<T> = std::sync::Arc<T>;
}
