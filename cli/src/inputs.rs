//! Inputs that are given by name, and made-up ones for `bench`.

use std::ffi::{OsStr, OsString};

use packrt::{DataType, Device, Port, Result, Tensor, Value};

use crate::invalid;

/// The size of a named axis that is not an input's first.
const USUAL_SIZE: usize = 64;

/// Splits `NAME=ARG`, unless the whole is the name of a file.
fn named<'a>(argument: &'a OsStr, ports: &[Port]) -> Option<(&'a str, &'a str)> {
    let text = argument.to_str()?;
    let known = ports.iter().find_map(|port| {
        let rest = text.strip_prefix(&port.name)?.strip_prefix('=')?;
        Some((&text[..port.name.len()], rest))
    });
    let is_file = |path: &str| std::path::Path::new(path).exists();
    let names_a_file =
        is_file(text) || text.rsplit_once(':').is_some_and(|(path, _)| is_file(path));
    known.or_else(|| text.split_once('=').filter(|_| !ports.is_empty())).filter(|_| !names_a_file)
}

/// The arguments in the parameters' order. Those without a name fill the places that are left.
pub fn in_order(arguments: &[OsString], ports: &[Port]) -> Result<Vec<OsString>> {
    if arguments.iter().all(|argument| named(argument, ports).is_none()) {
        return Ok(arguments.to_vec());
    }
    let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
    let (mut places, mut unnamed) = (vec![None; ports.len()], Vec::new());
    for argument in arguments {
        let Some((name, value)) = named(argument, ports) else {
            unnamed.push(argument.clone());
            continue;
        };
        let Some(position) = names.iter().position(|known| *known == name) else {
            return invalid(format!("expected one of the inputs {names:?}, got `{name}`"));
        };
        if places[position].replace(OsString::from(value)).is_some() {
            return invalid(format!("the input `{name}` is given twice"));
        }
    }
    let mut unnamed = unnamed.into_iter();
    let fill = |(place, name): (Option<OsString>, &&str)| {
        place
            .or_else(|| unnamed.next())
            .map_or_else(|| invalid(format!("the input `{name}` is missing")), Ok)
    };
    let ordered: Vec<_> = places.into_iter().zip(&names).map(fill).collect::<Result<_>>()?;
    Ok(ordered.into_iter().chain(unnamed).collect())
}

/// A number as a model's input that has no axes.
pub fn without_axes(number: &Value, dtype: DataType) -> Result<Tensor> {
    match dtype {
        DataType::F32 => Tensor::from_slice(&[number.get::<f32>()?], []),
        DataType::F64 => Tensor::from_slice(&[number.get::<f64>()?], []),
        DataType::I32 => Tensor::from_slice(&[number.get::<i32>()?], []),
        DataType::I64 => Tensor::from_slice(&[number.get::<i64>()?], []),
        DataType::BOOL => Tensor::from_slice(&[number.get::<bool>()?], []),
        _ => invalid(format!("expected a .npy file of {dtype}, got a number")),
    }
}

/// Reads `AXIS=SIZE`.
pub fn axis_size(text: &str) -> Result<(String, usize), String> {
    let parsed = text
        .rsplit_once('=')
        .and_then(|(name, size)| Some((name.trim().to_owned(), size.trim().parse().ok()?)));
    parsed.ok_or_else(|| "expected AXIS=SIZE, such as batch=8".to_owned())
}

/// A tensor of ones, or else zeros, for each port. `None` if the model does not say what it takes.
pub fn made_up(
    ports: &[Port],
    sizes: &[(String, usize)],
    ones: bool,
    device: Device,
) -> Result<Option<Vec<Tensor>>> {
    let names: Vec<_> = ports
        .iter()
        .flat_map(|port| port.axes.iter().flatten())
        .filter_map(|axis| axis.name.as_ref())
        .collect();
    if let Some((unknown, _)) = sizes.iter().find(|(name, _)| !names.contains(&name)) {
        return invalid(format!("--shape: expected one of the axes {names:?}, got `{unknown}`"));
    }
    let mut sizes = sizes.to_vec();
    let mut tensors = Vec::new();
    for port in ports {
        let mut size_of = |(number, axis): (usize, &packrt::Axis)| {
            let usual = if number == 0 { 1 } else { USUAL_SIZE }
                .max(axis.min)
                .min(axis.max.unwrap_or(usize::MAX));
            let Some(name) = &axis.name else { return usual };
            sizes.push((name.clone(), usual));
            sizes.iter().find(|(known, _)| known == name).map_or(usual, |(_, size)| *size)
        };
        let shape: Option<Vec<_>> =
            port.axes.as_ref().map(|axes| axes.iter().enumerate().map(&mut size_of).collect());
        let Some((shape, dtype)) = shape.zip(port.dtype) else {
            return Ok(None);
        };
        let zeros = Tensor::zeros_of(&shape, dtype, Device::CPU)?;
        let filled = match one(dtype).filter(|_| ones) {
            Some(one) => Tensor::from_bytes(&one.repeat(zeros.len()), &shape, dtype)?,
            None => zeros,
        };
        tensors.push(filled.copy_to(port.device.unwrap_or(device))?);
    }
    Ok(Some(tensors))
}

fn one(dtype: DataType) -> Option<Vec<u8>> {
    Some(match dtype {
        DataType::F32 => 1f32.to_le_bytes().into(),
        DataType::I64 => 1i64.to_le_bytes().into(),
        DataType::I32 => 1i32.to_le_bytes().into(),
        DataType::BOOL => vec![1],
        _ => return None,
    })
}
