//! The Relax virtual machine.

mod annotations;
mod binding;
mod bytecode;
mod closure;
mod executable;
mod executor;
mod interpreter;
mod session;
mod stack;
mod vm;

pub(crate) use closure::Closure;
pub(crate) use executable::read;
pub(super) use interpreter::Frame;
use vm::Vm;
