//! Plain data and small utilities that every other layer uses.

mod device;
pub(crate) mod dlpack;
mod dtype;
mod element;
mod error;
pub(crate) mod file;
mod forever;
pub(crate) mod fork;
pub(crate) mod limits;
mod lock;
pub(crate) mod pages;
mod reader;

pub use device::{Device, DeviceKind};
pub use dtype::DataType;
pub use element::Element;
pub(crate) use error::{Context, catch_panic, ensure, error, fail};
pub use error::{Error, ErrorKind, Result};
pub(crate) use forever::forever;
pub(crate) use lock::{Lock, LockGuard, SlowLock, between_forks, locked};
pub(crate) use reader::Reader;

/// A map with a fast hasher that is seeded against collision attacks.
pub(crate) type FastMap<K, V> = foldhash::HashMap<K, V>;
