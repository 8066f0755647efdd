//! Plain data and small utilities that every other layer uses.

pub(crate) mod cancel;
pub(crate) mod cpu;
mod device;
mod dlpack;
mod dtype;
mod element;
mod error;
pub(crate) mod file;
mod forever;
pub(crate) mod fork;
mod hash;
pub(crate) mod json;
pub(crate) mod limits;
mod lock;
mod memory_file;
pub(crate) mod meter;
pub(crate) mod mistaken;
mod once;
pub(crate) mod pages;
mod reader;
mod table;
mod thread_slot;
mod warning;
mod zeroed;

pub use cancel::Cancellation;
pub use device::{Device, DeviceKind};
pub(crate) use dlpack::Description;
pub use dtype::DataType;
pub use element::Element;
pub(crate) use error::{Context, catch_panic, ensure, error, fail};
pub use error::{Error, ErrorKind, Result};
#[cfg(target_os = "linux")]
pub(crate) use error::{NO_DESCRIPTORS, is_out_of_descriptors};
pub(crate) use forever::forever;
pub(crate) use hash::{FastMap, FastSet, OrderedMap};
pub(crate) use lock::{Lock, LockGuard, SlowLock, SlowLockGuard, between_forks, locked};
pub(crate) use memory_file::{MemoryFile, Source};
pub(crate) use once::Once;
pub(crate) use reader::Reader;
pub(crate) use table::Table;
pub(crate) use thread_slot::{THREAD_SLOTS, thread_slot, usual_thread_slot};
pub(crate) use warning::warn_user;
pub(crate) use zeroed::zeroed;
