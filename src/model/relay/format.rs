//! A Relay program as it is stored: devices, constants, the names of kernels, and bytecode.

use std::io::Read;

use super::bytecode::{Decoder, Instruction};
use crate::base::limits::below;
use crate::base::{
    Context, DataType, DeviceKind, FastMap, Reader, Result, ensure, error, fail, limits,
};
use crate::device::memory::expect_global_scope;
use crate::tensor::Tensor;
use crate::weights::record;

const MAGIC: u64 = 0xD225_DE2F_4214_151D;
/// More than DLPack has kinds of.
const MOST_DEVICES: usize = 64;

pub(super) struct Program {
    /// The kinds of device that the code refers to by index.
    pub(super) devices: Vec<DeviceKind>,
    pub(super) constants: Vec<Constant>,
    pub(super) kernels: Vec<String>,
    pub(super) functions: Vec<Declaration>,
    pub(super) code: Vec<Instruction>,
}

pub(super) struct Constant {
    pub(super) content: Content,
    pub(super) device_index: usize,
}

pub(super) enum Content {
    Stored(Tensor),
    /// In a file of weights, under this name.
    LateBound(String),
}

pub(super) struct Declaration {
    pub(super) name: String,
    /// Each one's name, and the index of its device.
    pub(super) parameters: Vec<(String, usize)>,
    pub(super) registers: usize,
    pub(super) start: usize,
}

impl Constant {
    pub(super) fn as_integer(&self) -> Option<i64> {
        let Content::Stored(tensor) = &self.content else { return None };
        tensor.shape().is_empty().then(|| tensor.as_ref().integers().ok()?.pop())?
    }
}

pub(super) struct Devices {
    kinds: Vec<DeviceKind>,
    /// TVM 0.8 has no list of them, and names each by its kind.
    is_listed: bool,
}

impl Devices {
    fn read(reader: &mut Reader<'_>, has_scopes: bool) -> Result<Self> {
        let count = below(reader.i64()?, MOST_DEVICES, "a number of devices")?;
        ensure!(count > 0, VALUE, "expected at least one device");
        let mut kinds = Vec::new();
        for _ in 0..count {
            kinds.push(DeviceKind::from_code(reader.i32()?));
            reader.i32()?;
            if has_scopes {
                expect_global_scope(Some(&reader.name()?))?;
            }
        }
        below(reader.i32()?.into(), count, "the index of the host")?;
        Ok(Self { kinds, is_listed: true })
    }

    pub(super) fn index(&mut self, number: i64) -> Result<usize> {
        if self.is_listed {
            return below(number, self.kinds.len(), "a device");
        }
        let kind = DeviceKind::from_code(below(number, MOST_DEVICES, "a kind of device")? as i32);
        Ok(self.kinds.iter().position(|known| *known == kind).unwrap_or_else(|| {
            self.kinds.push(kind);
            self.kinds.len() - 1
        }))
    }
}

/// The minor number of a version such as `0.14.dev0`.
fn release(version: &str) -> Result<u32> {
    let minor = version.strip_prefix("0.").and_then(|rest| rest.split('.').next()?.parse().ok());
    let known = minor.filter(|minor| (8..=20).contains(minor));
    known
        .ok_or_else(|| error!(UNSUPPORTED, "expected bytecode of TVM 0.8 to 0.20, got {version:?}"))
}

impl Program {
    pub(super) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.magic(MAGIC, "Relay bytecode")?;
        let devices = match release(&reader.name()?)? {
            8 => Devices { kinds: Vec::new(), is_listed: false },
            14 => return Self::read_either_form(reader),
            release => Devices::read(reader, release > 14)?,
        };
        Self::read_after(devices, reader)
    }

    /// Devices gained a memory scope during 0.14. The first one is followed by the length of "" or of
    /// "global", or else by another device or by the host's index and a count, which are neither.
    fn read_either_form(reader: &mut Reader<'_>) -> Result<Self> {
        let (len, start) = (reader.remaining(), reader.take::<u64>(3)?);
        let mut whole = bytemuck::cast_slice(&start).chain(reader.stream());
        let reader = &mut Reader::new(&mut whole, len);
        Self::read_after(Devices::read(reader, matches!(start[2], 0 | 6))?, reader)
    }

    fn read_after(mut devices: Devices, reader: &mut Reader<'_>) -> Result<Self> {
        let (names, constants) = (reader.names()?, constants(reader, &mut devices)?);
        let kernels = reader.names()?;
        // Each kernel's attributes, which only profilers show.
        reader.list(16, |reader| {
            reader.u64()?;
            reader.list(16, |reader| {
                reader.framed(|_| Ok(())).and_then(|()| reader.framed(|_| Ok(())))
            })
        })?;

        let (mut declared, mut code) = (FastMap::default(), Vec::new());
        for _ in 0..reader.count(48)? {
            let (mut function, len) = declaration(reader, &mut devices)?;
            function.start = code.len();
            let rows = (0..len).map(|_| reader.words()).collect::<Result<Vec<_>>>();
            let decoder = Decoder {
                constants: &constants,
                kernels: kernels.len(),
                functions: names.len(),
                devices: &mut devices,
                registers: function.registers,
                start: function.start,
                objects: Default::default(),
            };
            code.extend(
                rows.and_then(|rows| decoder.decode(&rows))
                    .context(|| format!("the function `{}`", function.name))?,
            );
            declared.insert(function.name.clone(), function);
        }
        let functions = names.iter().map(|name| {
            declared.remove(name).ok_or_else(|| error!(VALUE, "the function `{name}` has no code"))
        });
        let functions = functions.collect::<Result<_>>()?;
        Ok(Self { devices: devices.kinds, constants, kernels, functions, code })
    }

    pub(super) fn position(&self, function: &str) -> Result<usize> {
        self.functions.iter().position(|known| known.name == function).ok_or_else(|| {
            crate::module::no_such_function("the model", function, &self.function_names())
        })
    }

    pub(super) fn function_names(&self) -> Vec<String> {
        self.functions.iter().map(|function| function.name.clone()).collect()
    }
}

fn constants(reader: &mut Reader<'_>, devices: &mut Devices) -> Result<Vec<Constant>> {
    // Late-bound ones came with the list of devices.
    let is_tagged = devices.is_listed;
    let contents = reader.list(12, |reader| {
        Ok(match if is_tagged { reader.u32()? } else { 0 } {
            0 => {
                let tensor = record::read_with(reader, DataType::out_of_classic)?;
                tensor.give_up_slices()?;
                Content::Stored(tensor)
            }
            1 => Content::LateBound(reader.name()?),
            tag => fail!(VALUE, "expected a constant of kind 0 or 1, got {tag}"),
        })
    })?;
    let (count, places) = (contents.len(), reader.words()?);
    ensure!(
        places.len() == count,
        VALUE,
        "expected the devices of {count} constants, got {}",
        places.len()
    );
    let constant = |(content, place)| Ok(Constant { content, device_index: devices.index(place)? });
    contents.into_iter().zip(places).map(constant).collect()
}

/// A function, and the number of its instructions.
fn declaration(reader: &mut Reader<'_>, devices: &mut Devices) -> Result<(Declaration, usize)> {
    let (head, names, places) = (reader.names()?, reader.names()?, reader.words()?);
    let parse = || match &head[..] {
        [name, registers, len] => Some((name.clone(), registers.parse().ok()?, len.parse().ok()?)),
        _ => None,
    };
    let (name, registers, len) =
        parse().ok_or_else(|| error!(VALUE, "expected a function's name and two sizes"))?;
    let (arity, limit) = (names.len(), limits::REGISTERS);
    ensure!(
        (arity..=limit).contains(&registers) && places.len() == arity,
        VALUE,
        "`{name}` has {arity} parameters on {} devices, and {registers} registers of at most {limit}",
        places.len()
    );
    let parameters =
        names.into_iter().zip(places).map(|(name, place)| Ok((name, devices.index(place)?)));
    Ok((
        Declaration { name, parameters: parameters.collect::<Result<_>>()?, registers, start: 0 },
        len,
    ))
}
