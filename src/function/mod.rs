//! Packed functions: calling them, making them, and finding them by name.

pub(crate) mod adapt;
mod arguments;
mod closure;
pub(crate) mod holdings;
mod packed;
pub(crate) mod raised;
pub(crate) mod reading;
mod recipient;
pub mod registry;
mod slot;
mod staging;
pub(crate) mod unclaimed;

pub use arguments::Arguments;
pub(crate) use arguments::{CallArgs, lend_all};
pub use closure::IntoFunction;
pub use packed::Function;
pub use packed::SafeCall;
pub(crate) use packed::{Callable, answer_c, call_from_c, call_safe};
pub(crate) use slot::{Omissible, Rest, Slot};
