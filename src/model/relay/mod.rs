//! The Relay virtual machine of classic TVM.

mod bytecode;
mod executable;
mod executor;
mod format;
mod interpreter;
mod session;

pub(crate) use executable::{Executable, read};
pub(crate) use session::for_classic_client;
