//! The Relax virtual machine.

mod bytecode;
mod closure;
mod executable;
mod interpreter;
mod session;
mod stack;
mod vm;

pub(crate) use closure::Closure;
pub(crate) use executable::{Executable, read};
pub(super) use interpreter::Frame;
pub(crate) use vm::{Vm, VmContext};
