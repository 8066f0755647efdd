//! Instructions, decoded and checked once so that running them needs no checks.

use std::ops::Range;

use crate::base::limits::below;
use crate::base::{Context, Result, ensure, fail};

const VOID_REGISTER: i64 = 1 << 54;
const CONTEXT_REGISTER: i64 = VOID_REGISTER + 1;

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(usize),
    Immediate(i64),
    Constant(usize),
    Function(usize),
    None,
    Context,
}

#[derive(Clone)]
pub(super) enum Instruction {
    /// `operands` indexes the executable's list of operands.
    Call {
        result: Option<usize>,
        callee: usize,
        operands: Range<usize>,
    },
    /// Stands for a call of `vm.builtin.null_value`, which is about a third of most programs.
    Clear(usize),
    Return(Option<usize>),
    Goto(usize),
    /// Goes to `target` if the register is zero.
    If {
        condition: usize,
        target: usize,
    },
}

/// Every function's instructions, one function after another.
pub(super) struct Code {
    pub(super) instructions: Vec<Instruction>,
    pub(super) operands: Vec<Operand>,
}

/// The raw instruction stream, and the sizes of the tables that it refers to.
pub(super) struct Decoder<'a> {
    pub(super) offsets: &'a [i64],
    pub(super) words: &'a [i64],
    pub(super) constants: usize,
    pub(super) functions: usize,
    pub(super) null_value: Option<usize>,
}

impl Decoder<'_> {
    /// Appends one function's instructions to `code`, and returns where they start.
    pub(super) fn decode(
        &self,
        range: Range<i64>,
        registers: usize,
        code: &mut Code,
    ) -> Result<usize> {
        let (first, total) = (code.instructions.len(), self.offsets.len());
        let start = below(range.start, total, "a first instruction")?;
        let offsets = &self.offsets
            [start..below(range.end, total + 1, "an end of the instructions")?.max(start)];
        // Functions that overlapped could make a small file decode to a huge one.
        ensure!(
            first + offsets.len() <= total,
            VALUE,
            "its instructions overlap another function's"
        );
        for (index, offset) in offsets.iter().enumerate() {
            // The compiler writes loops as recursion, so a backward jump is damage, and might never end.
            let target = |jump: i64| {
                ensure!(jump > 0, VALUE, "expected a jump forwards, got {jump}");
                Ok(first
                    + below(jump.saturating_add(index as i64), offsets.len(), "a jump target")?)
            };
            let instruction = self.instruction(*offset, registers, target, &mut code.operands);
            code.instructions.push(instruction.context(|| format!("instruction {index}"))?);
        }
        ensure!(
            matches!(code.instructions[first..].last(), Some(Instruction::Return(_))),
            VALUE,
            "it does not end with a return"
        );
        Ok(first)
    }

    fn instruction(
        &self,
        offset: i64,
        registers: usize,
        target: impl Fn(i64) -> Result<usize>,
        operands: &mut Vec<Operand>,
    ) -> Result<Instruction> {
        let register = |number| below(number, registers, "a register");
        let optional = |number| (number != VOID_REGISTER).then(|| register(number)).transpose();
        Ok(match self.words[below(offset, self.words.len(), "an instruction's offset")?..] {
            [1, result, callee, count, ref rest @ ..] => {
                let (result, callee) =
                    (optional(result)?, below(callee, self.functions, "a function")?);
                let words = &rest[..below(count, rest.len() + 1, "a number of operands")?];
                let start = operands.len();
                ensure!(
                    start + words.len() <= self.words.len(),
                    VALUE,
                    "it overlaps another instruction"
                );
                for word in words {
                    operands.push(self.operand(*word, registers)?);
                }
                match result {
                    Some(register) if Some(callee) == self.null_value && words.is_empty() => {
                        Instruction::Clear(register)
                    }
                    _ => Instruction::Call { result, callee, operands: start..operands.len() },
                }
            }
            [2, source, ..] => Instruction::Return(optional(source)?),
            [3, jump, ..] => Instruction::Goto(target(jump)?),
            [4, condition, jump, ..] => {
                Instruction::If { condition: register(condition)?, target: target(jump)? }
            }
            ref words => fail!(
                VALUE,
                "expected a whole instruction with an opcode from 1 to 4, got {:?}",
                &words[..words.len().min(4)]
            ),
        })
    }

    fn operand(&self, word: i64, registers: usize) -> Result<Operand> {
        Ok(match (word as u64 >> 56, word << 8 >> 8) {
            (0, VOID_REGISTER) => Operand::None,
            (0, CONTEXT_REGISTER) => Operand::Context,
            (0, number) => Operand::Register(below(number, registers, "a register")?),
            (1, number) => Operand::Immediate(number),
            (2, index) => Operand::Constant(below(index, self.constants, "a constant")?),
            (3, index) => Operand::Function(below(index, self.functions, "a function")?),
            (kind, _) => fail!(VALUE, "expected an operand of kind 0 to 3, got {kind}"),
        })
    }
}
