//! The Relax virtual machine.

mod annotations;
mod binding;
mod bytecode;
mod closure;
mod description;
mod destinations;
mod executable;
mod executor;
mod heap;
mod instrument;
mod interpreter;
pub(crate) mod replay;
mod session;
mod shortcuts;
mod steady;
mod vm;

pub(crate) use closure::Closure;
pub(crate) use executable::read;
#[cfg(feature = "classic-relax")]
pub(crate) use executable::read_classic;
pub(crate) use heap::Heap;
use vm::Vm;
