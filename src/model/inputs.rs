//! Checks a call's arguments against what the model says of its inputs.

use smallvec::SmallVec;

use crate::base::{Result, ensure, error, fail};
use crate::module::Port;
use crate::object::ValueRef;
use crate::tensor::TensorRef;

pub(super) fn check(function: &str, ports: &[Port], args: &[ValueRef<'_>]) -> Result<()> {
    if args.len() != ports.len() {
        let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
        fail!(INPUT, "{function}: expected the inputs {names:?}, got {} arguments", args.len());
    }
    // Each named axis so far: its size, and the input that gave it that.
    let mut sizes = SmallVec::<[(&str, usize, &str); 8]>::new();
    for (port, arg) in ports.iter().zip(args) {
        let Some(axes) = &port.axes else { continue };
        let name = port.name.as_str();
        let wrong = |got: &dyn std::fmt::Display| {
            error!(
                INPUT,
                "input `{name}`: expected {}, got {got}",
                port.type_name().unwrap_or_default()
            )
        };
        let tensor: TensorRef<'_> = arg.get().map_err(|_| wrong(&arg.type_name()))?;
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        let allows = |(axis, size): (&crate::Axis, &usize)| {
            (axis.min..=axis.max.unwrap_or(usize::MAX)).contains(size)
        };
        if Some(dtype) != port.dtype
            || shape.len() != axes.len()
            || !axes.iter().zip(shape).all(allows)
        {
            let is_empty = axes.iter().zip(shape).any(|(axis, size)| *size == 0 && axis.min > 0);
            return Err(wrong(&format_args!(
                "{dtype}{shape:?}{}",
                if is_empty { ", which is empty" } else { "" }
            )));
        }
        for (axis, &size) in axes.iter().zip(shape) {
            let Some(axis) = axis.name.as_deref() else { continue };
            match sizes.iter().find(|(known, ..)| *known == axis) {
                None => sizes.push((axis, size, name)),
                Some((_, earlier, other)) => ensure!(
                    *earlier == size,
                    INPUT,
                    "input `{name}`: expected `{axis}` to be {earlier}, as in `{other}`, got {size}"
                ),
            }
        }
    }
    Ok(())
}
