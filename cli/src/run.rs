//! `packrt run`.

use std::io::Write;
use std::path::PathBuf;

use packrt::{Result, Shape, Tensor, Value, ValueKind};

use crate::{call, out_folder};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    call: call::Options,
    /// Write the out: tensors and then the result's leaves to DIR/0.npy, DIR/1.npy, ..., in place
    /// of an earlier run's
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let call = options.call.bind(options.call.load()?)?;
    let result = call.invoke()?;
    call.device.synchronize()?;
    let (mut tensors, mut others) = (call.outputs, Vec::new());
    collect_leaves(&result, &mut tensors, &mut others)?;
    if let Some(folder) = &options.out {
        out_folder::replace_results(folder, &tensors, &call.files)?;
    }
    for (index, tensor) in tensors.iter().enumerate() {
        let port =
            call.output_ports.get(index).filter(|port| port.name != format!("output{index}"));
        let name = port.map(|port| format!(" {}", port.name)).unwrap_or_default();
        writeln!(out, "{index}{name}: {}{:?} {tensor}", tensor.dtype(), tensor.shape())?;
    }
    for other in &others {
        writeln!(out, "not a tensor: {other:?}")?;
    }
    if tensors.is_empty() && others.is_empty() {
        writeln!(out, "no result")?;
    }
    Ok(())
}

fn collect_leaves(value: &Value, tensors: &mut Vec<Tensor>, others: &mut Vec<Value>) -> Result<()> {
    let value = value.snapshot();
    match value.kind() {
        ValueKind::None => {}
        ValueKind::Tensor => tensors.push(value.get()?),
        ValueKind::Int => tensors.push(Tensor::from_slice(&[value.get::<i64>()?], [])?),
        ValueKind::Float => tensors.push(Tensor::from_slice(&[value.get::<f64>()?], [])?),
        ValueKind::Bool => tensors.push(Tensor::from_slice(&[value.get::<bool>()?], [])?),
        ValueKind::Shape => {
            let extents: Vec<_> =
                value.get::<Shape>()?.iter().map(|extent| *extent as i64).collect();
            tensors.push(Tensor::from_slice(&extents, [extents.len()])?);
        }
        ValueKind::Tuple => value
            .get::<&[Value]>()?
            .iter()
            .try_for_each(|item| collect_leaves(item, tensors, others))?,
        _ => others.push(value),
    }
    Ok(())
}
