//! Printing, assertions, and callbacks that a model makes by name.

use std::collections::BTreeMap;
use std::io::Write;

use super::{Entry, nothing, vm};
use crate::base::{Context, Lock, Result, error, limits};
use crate::function::{CallArgs, Function, registry};
use crate::object::{Value, ValueKind, ValueRef};
use crate::tensor::TensorRef;

pub(super) const SAFE: &[Entry] = &[
    ("relax.run.print", |args| {
        Ok(writeln!(std::io::stdout(), "{}", format(args, 0, " ")?).map(nothing)?)
    }),
    ("relax.run.assert_op", assert_op),
    ("vm.builtin.debug_print", |args| {
        let (line, tensor) = (args.get::<&str>(0)?, args.get::<TensorRef<'_>>(1)?);
        Ok(writeln!(
            std::io::stdout(),
            "{line}: shape = {:?}, dtype = {}, data =\n{tensor}",
            tensor.shape(),
            tensor.dtype()
        )
        .map(nothing)?)
    }),
    ("vm.builtin.invoke_debug_func", |args| {
        registry::get(args.get(1)?).context(|| args.name)?.call_packed(args.rest(2)?).map(nothing)
    }),
    ("vm.builtin.register_py_func", register_callback),
    ("vm.builtin.get_py_func", |args| callback(args.get(0)?).map(Value::from)),
    ("vm.builtin.call_py_func", call_callback),
    ("vm.builtin.clear_py_func_registry", |_| {
        let cleared = std::mem::take(&mut *CALLBACKS.lock());
        Ok(nothing(cleared))
    }),
];

static CALLBACKS: Lock<BTreeMap<String, Function>> = Lock::new(BTreeMap::new());

fn register_callback(args: CallArgs<'_>) -> Result<Value> {
    let (name, function) = (args.get(0)?, args.get(1)?);
    let replaced = CALLBACKS.lock().insert(name, function);
    Ok(nothing(replaced))
}

fn callback(name: &str) -> Result<Function> {
    let function = CALLBACKS.lock().get(name).cloned();
    function
        .ok_or_else(|| error!(KEY, "`{name}` has not been given to vm.builtin.register_py_func"))
}

fn call_callback(args: CallArgs<'_>) -> Result<Value> {
    let (name, arguments): (&str, &[Value]) = args.get(0)?;
    callback(name)?.call_packed(Value::views(arguments))
}

fn assert_op(args: CallArgs<'_>) -> Result<Value> {
    if vm::condition(args)? {
        return Ok(Value::NONE);
    }
    let message = format(args, 1, ", ")?;
    Err(error!(ASSERTION, "{}", if message.is_empty() { "Assertion Failed" } else { &message }))
}

fn render(value: &ValueRef<'_>, depth: usize) -> Result<String> {
    Ok(match value.kind() {
        ValueKind::Tensor => value.get::<TensorRef<'_>>()?.to_string(),
        ValueKind::String => value.get()?,
        ValueKind::Shape => format!("{:?}", value.extents().unwrap_or_default()),
        ValueKind::Tuple if depth < limits::NESTING => {
            let items = value.get::<&[Value]>()?.iter().map(|item| render(item.view(), depth + 1));
            format!("({})", items.collect::<Result<Vec<_>>>()?.join(", "))
        }
        _ => format!("{value:?}"),
    })
}

/// Fills the template at `position`, in the syntax of Python's `str.format`, with the later arguments.
fn format(args: CallArgs<'_>, position: usize, separator: &str) -> Result<String> {
    let mut rest: &str = args.get(position)?;
    let values = args
        .rest(position + 1)?
        .iter()
        .map(|value| render(value, 0))
        .collect::<Result<Vec<_>>>()?;
    if rest.is_empty() {
        return Ok(values.join(separator));
    }
    let (mut text, mut next) = (String::new(), 0..);
    while let Some(start) = rest.find(['{', '}']) {
        text += &rest[..start];
        let (brace, after) = rest[start..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            (text, rest) = (text + brace, after);
            continue;
        }
        let unusable = || {
            args.at_fault(
                position,
                error!(VALUE, "cannot fill {:?} from {} values", &rest[start..], values.len()),
            )
        };
        let (field, after) = after.split_once('}').filter(|_| brace == "{").ok_or_else(unusable)?;
        let index = match field.split([':', '!']).next().unwrap_or_default() {
            "" => next.next(),
            number => number.parse::<usize>().ok(),
        };
        text += index.and_then(|index| values.get(index)).ok_or_else(unusable)?;
        rest = after;
    }
    Ok(text + rest)
}
