//! Compiled programs, kept so that other processes and machines need not compile them again.
//!
//! It works without set-up, in a [`Folder`] under the user's cache folder. Nothing that goes wrong
//! here fails a launch: the program is compiled instead, and `tracing` gets a warning.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PACKRT_CACHE_DIR` | the folder; empty for none |
//! | `PACKRT_CACHE_MIB` | its size limit, by default 512 |
//! | `PACKRT_CACHE_REDIS` | a server's URL, searched after the folder; needs the feature `redis` |

mod entry;
mod folder;
mod key;
#[cfg(feature = "redis")]
mod redis;
mod store;

pub use entry::Entry;
pub use folder::Folder;
pub use key::{Id, Key};
#[cfg(feature = "redis")]
pub use redis::Redis;
pub(crate) use store::load;
pub use store::{Store, fetch, set_stores, stores};
