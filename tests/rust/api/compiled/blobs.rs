//! Module trees and bytecode, written by hand.

use packrt::{Module, Result};

use crate::support::library_with_blob;

pub fn text(text: &str) -> Vec<u8> {
    [&text.len().to_le_bytes(), text.as_bytes()].concat()
}

pub fn numbers(numbers: &[i64]) -> Vec<u8> {
    [numbers.len() as i64].iter().chain(numbers).flat_map(|number| number.to_le_bytes()).collect()
}

/// One module of a tree.
pub fn module(kind: &str, payload: &[u8]) -> Vec<u8> {
    [&text(kind)[..], &payload.len().to_le_bytes(), payload].concat()
}

/// The operand that stands for the running model.
pub const CONTEXT: i64 = (1 << 54) + 1;

/// A library whose `main` has one argument and these instructions.
pub fn program(registers: i64, instructions: &[&[i64]]) -> Result<Module> {
    program_calling(&[], 1, registers, instructions)
}

/// `main` is function 0, and the `callees` follow it.
pub fn program_calling(
    callees: &[&str],
    arity: i64,
    registers: i64,
    instructions: &[&[i64]],
) -> Result<Module> {
    let offsets: Vec<_> =
        (0..instructions.len()).map(|index| instructions[..index].concat().len() as i64).collect();
    let declare = |kind: i32, name, fields: [i64; 5]| {
        [&kind.to_le_bytes()[..], &text(name), &numbers(&fields)[8..]].concat()
    };
    let payload = [
        0xD225_DE2F_4214_151Eu64.to_le_bytes().into(),
        text("0.14"),
        (callees.len() + 1).to_le_bytes().into(),
        declare(1, "main", [0, offsets.len() as i64, arity, registers, 0]),
        callees.iter().flat_map(|name| declare(0, name, [0; 5])).collect(),
        numbers(&[]),
        numbers(&[]),
        numbers(&offsets),
        numbers(&instructions.concat()),
    ];
    let executable = module("relax.VMExecutable", &payload.concat());
    library_with_blob(&[numbers(&[0, 0]), numbers(&[]), executable].concat())
}
