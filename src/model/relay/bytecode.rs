//! Instructions, decoded and checked once so that running them needs no checks of indices.

use super::format::{Constant, Devices};
use crate::base::limits::below;
use crate::base::{Context, DataType, FastSet, Result, ensure, fail, limits};
use crate::tensor::layout;

/// How far a call's result is followed in search of a return.
const TAIL_SEARCH: usize = 1024;

/// A `usize` here is a register, unless its name says otherwise. Each result goes to `to`.
pub(super) enum Instruction {
    Move {
        from: usize,
        to: usize,
    },
    Clear(usize),
    Integer {
        value: i64,
        to: usize,
    },
    Constant {
        index: usize,
        to: usize,
    },
    Storage {
        bytes: Given<usize>,
        device_index: usize,
        to: usize,
    },
    Tensor {
        storage: usize,
        offset: usize,
        shape: Given<Box<[usize]>>,
        dtype: DataType,
        to: usize,
    },
    Reshape {
        tensor: usize,
        shape: usize,
        to: usize,
    },
    ShapeOf {
        tensor: usize,
        to: usize,
    },
    Copy {
        tensor: usize,
        device_index: usize,
        to: usize,
    },
    /// The last arguments are its outputs.
    Kernel {
        index: usize,
        args: Box<[usize]>,
        has_one_output: bool,
    },
    /// A tuple if the tag is 0, and else algebraic data.
    Record {
        tag: i32,
        fields: Box<[usize]>,
        to: usize,
    },
    Field {
        record: usize,
        index: usize,
        to: usize,
    },
    Tag {
        record: usize,
        to: usize,
    },
    Closure {
        function_index: usize,
        captured: Box<[usize]>,
        to: usize,
    },
    /// Calls a function by its index, or a closure. A tail call's result is only returned.
    Call {
        callee: Given<usize>,
        args: Box<[usize]>,
        to: usize,
        is_tail: bool,
    },
    If {
        left: usize,
        right: usize,
        target_if_equal: usize,
        target_otherwise: usize,
    },
    Goto {
        target: usize,
    },
    Return(usize),
    /// No pattern of a `match` fits.
    Fatal,
}

pub(super) enum Given<T> {
    Fixed(T),
    InRegister(usize),
}

/// Decodes one function. Its targets count from the start of the whole program.
pub(super) struct Decoder<'a> {
    pub(super) constants: &'a [Constant],
    pub(super) kernels: usize,
    pub(super) functions: usize,
    pub(super) devices: &'a mut Devices,
    pub(super) registers: usize,
    pub(super) start: usize,
    /// The registers that are read as anything but a number.
    pub(super) objects: FastSet<usize>,
}

impl Decoder<'_> {
    /// Each of `rows` is a checksum, an opcode and its fields.
    pub(super) fn decode(mut self, rows: &[Vec<i64>]) -> Result<Vec<Instruction>> {
        let decode = |(at, row): (usize, &Vec<i64>)| {
            self.instruction(row, at, rows.len()).context(|| format!("instruction {at}"))
        };
        let mut code = rows.iter().enumerate().map(decode).collect::<Result<Vec<_>>>()?;
        let ends = matches!(code.last(), Some(Instruction::Return(_) | Instruction::Fatal));
        ensure!(ends, VALUE, "it does not end with a return");
        for at in 0..code.len() {
            let returns = matches!(code[at], Instruction::Call { to, .. } if self.only_returns(&code, at + 1, to));
            match &mut code[at] {
                // Loops are recursion, and may run for millions of rounds.
                Instruction::Call { is_tail, .. } => *is_tail = returns,
                // Each allocation loads its size and its offset as tensors.
                &mut Instruction::Constant { index, to } if !self.objects.contains(&to) => {
                    if let Some(value) = self.constants[index].as_integer() {
                        code[at] = Instruction::Integer { value, to };
                    }
                }
                _ => {}
            }
        }
        Ok(code)
    }

    /// Whether the code from `at` on does nothing but return what is in `register`.
    fn only_returns(&self, code: &[Instruction], mut at: usize, mut register: usize) -> bool {
        for _ in 0..TAIL_SEARCH {
            at = match code[at] {
                Instruction::Return(result) => return result == register,
                Instruction::Goto { target } => target - self.start,
                Instruction::Clear(other) if other != register => at + 1,
                Instruction::Move { from, to } if from == register => {
                    register = to;
                    at + 1
                }
                _ => break,
            };
        }
        false
    }

    fn register(&self, number: i64) -> Result<usize> {
        below(number, self.registers, "a register")
    }

    fn object(&mut self, number: i64) -> Result<usize> {
        self.register(number).inspect(|register| _ = self.objects.insert(*register))
    }

    fn objects(&mut self, count: i64, numbers: &[i64]) -> Result<Box<[usize]>> {
        expect_count(count, numbers)?.iter().map(|number| self.object(*number)).collect()
    }

    fn instruction(&mut self, row: &[i64], at: usize, len: usize) -> Result<Instruction> {
        use Instruction::*;
        let [checksum, opcode, ref fields @ ..] = *row else {
            fail!(VALUE, "expected a checksum and an opcode, got {row:?}");
        };
        let combine = |key: u64, field: &i64| {
            key ^ (*field as u64)
                .wrapping_add(0x9e37_79b9)
                .wrapping_add(key << 6)
                .wrapping_add(key >> 2)
        };
        // A fuzzer cannot guess it.
        let is_whole =
            cfg!(fuzzing) || fields.iter().fold(opcode as u64, combine) == checksum as u64;
        ensure!(is_whole, VALUE, "its checksum does not match");
        // The compiler writes loops as recursion, so a backward jump is damage, and might never end.
        let start = self.start;
        let target = |jump: i64| {
            ensure!(jump > 0, VALUE, "expected a jump forwards, got {jump}");
            Ok(start + below(jump.saturating_add(at as i64), len, "a jump target")?)
        };
        Ok(match (opcode, fields) {
            (0, &[from, to]) => Move { from: self.object(from)?, to: self.register(to)? },
            (1, &[result]) => Return(self.object(result)?),
            (2 | 3, &[callee, count, to, ref args @ ..]) => Call {
                callee: match opcode {
                    2 => Given::Fixed(below(callee, self.functions, "a function")?),
                    _ => Given::InRegister(self.object(callee)?),
                },
                args: self.objects(count, args)?,
                to: self.register(to)?,
                is_tail: false,
            },
            (4, &[index, count, outputs, ref args @ ..]) => Kernel {
                index: below(index, self.kernels, "a kernel")?,
                args: self.objects(count, args)?,
                has_one_output: outputs == 1,
            },
            (5, &[storage, offset, code, bits, lanes, rank, to, ref extents @ ..]) => Tensor {
                storage: self.object(storage)?,
                offset: self.register(offset)?,
                shape: Given::Fixed(shape(rank, extents)?.into()),
                dtype: DataType::from_classic_numbers(code, bits, lanes)?,
                to: self.register(to)?,
            },
            (6, &[storage, offset, shape, code, bits, lanes, to]) => Tensor {
                storage: self.object(storage)?,
                offset: self.register(offset)?,
                shape: Given::InRegister(self.object(shape)?),
                dtype: DataType::from_classic_numbers(code, bits, lanes)?,
                to: self.register(to)?,
            },
            (7, &[tag, count, to, ref fields @ ..]) => Record {
                tag: tag as i32,
                fields: self.objects(count, fields)?,
                to: self.register(to)?,
            },
            (8, &[function, count, to, ref captured @ ..]) => Closure {
                function_index: below(function, self.functions, "a function")?,
                captured: self.objects(count, captured)?,
                to: self.register(to)?,
            },
            (9, &[record, index, to]) => Field {
                record: self.object(record)?,
                index: below(index, limits::TUPLE_ITEMS, "a field")?,
                to: self.register(to)?,
            },
            (10, &[left, right, if_equal, otherwise]) => If {
                left: self.register(left)?,
                right: self.register(right)?,
                target_if_equal: target(if_equal)?,
                target_otherwise: target(otherwise)?,
            },
            // TVM 0.14 added the device, which the table of constants also has.
            (11, &[index, to] | &[index, _, to]) => Constant {
                index: below(index, self.constants.len(), "a constant")?,
                to: self.register(to)?,
            },
            (12, &[jump]) => Goto { target: target(jump)? },
            (13, &[record, to]) => Tag { record: self.object(record)?, to: self.register(to)? },
            (14, &[value, to]) => Integer { value, to: self.register(to)? },
            (15, &[]) => Fatal,
            // TVM 0.14 added a shape, which takes the size's place if it has any axis.
            (16, &[size, _, _, _, _, device, to] | &[size, _, _, _, _, device, 0, to]) => Storage {
                bytes: Given::InRegister(self.register(size)?),
                device_index: self.devices.index(device)?,
                to: self.register(to)?,
            },
            (16, &[_, _, code, bits, lanes, device, rank, to, ref extents @ ..]) => Storage {
                bytes: Given::Fixed(layout::byte_len(
                    shape(rank, extents)?,
                    DataType::from_classic_numbers(code, bits, lanes)?,
                )?),
                device_index: self.devices.index(device)?,
                to: self.register(to)?,
            },
            (17, &[tensor, to]) => ShapeOf { tensor: self.object(tensor)?, to: self.register(to)? },
            (18, &[tensor, shape, to]) => Reshape {
                tensor: self.object(tensor)?,
                shape: self.object(shape)?,
                to: self.register(to)?,
            },
            (19, &[tensor, _, device, to]) => Copy {
                tensor: self.object(tensor)?,
                device_index: self.devices.index(device)?,
                to: self.register(to)?,
            },
            (20, &[register]) => Clear(self.register(register)?),
            _ => fail!(
                VALUE,
                "expected an opcode from 0 to 20 and its fields, got {opcode} with {}",
                fields.len()
            ),
        })
    }
}

fn expect_count(count: i64, items: &[i64]) -> Result<&[i64]> {
    ensure!(
        count == items.len() as i64,
        VALUE,
        "expected a list of {count}, got one of {}",
        items.len()
    );
    Ok(items)
}

fn shape(rank: i64, extents: &[i64]) -> Result<&[usize]> {
    below(rank, limits::RANK + 1, "a number of axes")?;
    layout::unsigned(expect_count(rank, extents)?)
}
