//! The Relax virtual machine.

mod allocation;
mod annotations;
mod binding;
mod bytecode;
mod closure;
mod description;
mod executable;
mod executor;
mod heap;
mod interpreter;
pub(crate) mod replay;
mod session;
mod stack;
mod vm;

pub(crate) use closure::Closure;
pub(crate) use executable::read;
pub(crate) use heap::Heap;
pub(super) use interpreter::Frame;
use vm::Vm;
