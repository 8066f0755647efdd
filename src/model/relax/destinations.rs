//! Lets a program's kernels write its results straight to the caller's tensors.

use std::cell::Cell;
use std::ops::Range;

use smallvec::SmallVec;

use super::bytecode::{Instruction, Operand};
use super::executable::Program;
use super::steady::STEERING;
use crate::base::{FastMap, Result};
use crate::object::{Value, ValueRef};
use crate::tensor::{Tensor, TensorRef};

/// The built-ins whose result is their first argument's memory.
const VIEWS: [&str; 3] = ["vm.builtin.reshape", "vm.builtin.copy", "runtime.TVMTensorCreateView"];

/// By a result's position.
pub(super) type Destinations = SmallVec<[Option<Tensor>; 4]>;

thread_local!(static OFFERED: Cell<Option<Box<Destinations>>> = const { Cell::new(None) });

/// Offers those of `outputs` that kernels can use to the program that `call` enters.
pub(super) fn offer(
    program: &Program,
    args: &[ValueRef<'_>],
    outputs: &[Option<&Tensor>],
    call: impl FnOnce() -> Result<Value>,
) -> Result<Value> {
    let usable = |at: usize| {
        let tensor = outputs[at]?;
        let is_apart = |other: TensorRef<'_>| matches!(tensor.as_ref().overlaps(other), Ok(false));
        let mut others = outputs.iter().enumerate().filter(|(other, _)| *other != at);
        // A kernel that trusts its indices must not keep them where others can write.
        let may_steer = program.description.is_some() && STEERING.contains(&tensor.dtype());
        let is_usable = !may_steer
            && tensor.as_ref().is_kernel_ready()
            && !tensor.is_read_only()
            && args.iter().all(|arg| arg.get().map_or(arg.object().is_none(), is_apart))
            && others.all(|(_, other)| other.is_none_or(|other| is_apart(other.as_ref())));
        is_usable.then(|| tensor.clone())
    };
    let offered = Box::new((0..outputs.len()).map(usable).collect());
    let _ = OFFERED.try_with(|slot| slot.set(Some(offered)));
    let outcome = call();
    take();
    outcome
}

#[inline]
pub(super) fn take() -> Option<Box<Destinations>> {
    OFFERED.try_with(Cell::take).ok().flatten()
}

/// Which of a function's results each register's memory becomes, where only one way leads there.
pub(super) fn results_by_register(program: &Program, body: Range<usize>) -> FastMap<usize, usize> {
    let (mut makers, mut returned) = (FastMap::default(), Vec::new());
    for instruction in &program.code.instructions[body] {
        match instruction {
            Instruction::Call { result: Some(register), callee, operands } => {
                let call =
                    (&*program.functions[*callee].name, &program.code.operands[operands.clone()]);
                makers.entry(*register).and_modify(|maker| *maker = None).or_insert(Some(call));
            }
            Instruction::Return(register) => returned.push(*register),
            _ => {}
        }
    }
    let [Some(returned)] = returned[..] else { return FastMap::default() };
    let whole = [Operand::Register(returned)];
    let results = match makers.get(&returned) {
        Some(Some(("vm.builtin.make_tuple", items))) => items,
        _ => &whole[..],
    };
    let origin = |result: &Operand| {
        let mut operand = *result;
        for _ in 0..VIEWS.len() {
            let Operand::Register(register) = operand else { break };
            match (*makers.get(&register)?)? {
                (name, [viewed, ..]) if VIEWS.contains(&name) => operand = *viewed,
                _ => return Some(register),
            }
        }
        None
    };
    results.iter().enumerate().filter_map(|(at, result)| Some((origin(result)?, at))).collect()
}
