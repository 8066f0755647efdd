//! How front ends build and read containers: `runtime.*` for classic ones, `ffi.*` for later ones.

use super::Entry;
use crate::abi::classic::ClassicObject;
use crate::base::{Context, Reader, Result, ensure, error, file};
use crate::function::CallArgs;
use crate::object::{Value, ValueKind, ValueRef};
use crate::tensor::Tensor;
use crate::weights::{Weights, params};

pub(super) const SAFE: &[Entry] = &[
    ("runtime.String", |args| ClassicObject::string_object(Value::from_text_bytes(args.get(0)?))),
    ("runtime.GetFFIString", |args| args.get(0).map(Value::from_text_bytes)),
    ("ffi.String", |args| args.get(0).map(Value::from_text_bytes)),
    ("ffi.Bytes", |args| args.get(0).map(Value::from_bytes)),
    ("runtime.ShapeTuple", shape),
    ("ffi.Shape", shape),
    ("runtime.GetShapeTupleSize", |args| Value::new(args.extents(0)?.len())),
    ("runtime.GetShapeTupleElem", shape_item),
    ("runtime.Array", array),
    ("ffi.Array", array),
    ("runtime.ArraySize", array_size),
    ("ffi.ArraySize", array_size),
    ("runtime.ArrayGetItem", |args| array_item(args).and_then(as_classic_object)),
    ("ffi.ArrayGetItem", array_item),
    ("runtime.Map", map),
    ("ffi.Map", map),
    ("runtime.MapSize", map_size),
    ("ffi.MapSize", map_size),
    ("runtime.MapCount", map_count),
    ("ffi.MapCount", map_count),
    ("runtime.MapGetItem", |args| map_item(args).and_then(as_classic_object)),
    ("ffi.MapGetItem", map_item),
    ("runtime.MapItems", map_items),
    ("runtime.LoadParams", |args| {
        params_map(Reader::decode(args.get(0)?, params::read).context(|| args.name)?)
    }),
    ("runtime.LoadParamsFromFile", load_params_file),
    ("runtime.SaveParams", save_params),
    ("runtime.SaveParamsToFile", save_params_file),
];

/// Classic containers hold only objects, so their clients expect a string as one.
fn as_classic_object(value: Value) -> Result<Value> {
    if value.kind() == ValueKind::String { ClassicObject::string_object(value) } else { Ok(value) }
}

fn shape(args: CallArgs<'_>) -> Result<Value> {
    Ok(Value::shape(&(0..args.len()).map(|at| args.get(at)).collect::<Result<Vec<_>>>()?))
}

fn shape_item(args: CallArgs<'_>) -> Result<Value> {
    let (extents, index) = (args.extents(0)?, args.get::<i64>(1)?);
    let extent = extents.get(index as usize).copied().map(Value::int);
    extent.ok_or_else(|| {
        args.at_fault(1, error!(INDEX, "expected an index below {}, got {index}", extents.len()))
    })
}

fn array(args: CallArgs<'_>) -> Result<Value> {
    Value::array((0..args.len()).map(|at| args.get(at)))
}

fn array_size(args: CallArgs<'_>) -> Result<Value> {
    Value::new(args.get::<&[Value]>(0)?.len())
}

fn array_item(args: CallArgs<'_>) -> Result<Value> {
    args.at(0)?.item(args.get(1)?).cloned().context(|| args.name)
}

fn map(args: CallArgs<'_>) -> Result<Value> {
    let count = args.len();
    ensure!(
        count.is_multiple_of(2),
        TYPE,
        "{}: expected keys and values in turn, got {count} arguments",
        args.name
    );
    Value::map((0..count).step_by(2).map(|at| Ok((args.get(at)?, args.get(at + 1)?))))
}

fn entries<'a>(args: CallArgs<'a>) -> Result<Vec<(&'a Value, &'a Value)>> {
    args.at(0).and_then(ValueRef::entries).context(|| args.name)
}

fn map_size(args: CallArgs<'_>) -> Result<Value> {
    Value::new(entries(args)?.len())
}

fn map_count(args: CallArgs<'_>) -> Result<Value> {
    Ok(Value::int(args.at(0)?.lookup(args.at(1)?).context(|| args.name)?.is_some().into()))
}

fn map_item(args: CallArgs<'_>) -> Result<Value> {
    let key = args.at(1)?;
    args.at(0)?
        .lookup(key)
        .context(|| args.name)?
        .cloned()
        .ok_or_else(|| error!(KEY, "{}: the map has no key {key:?}", args.name))
}

fn map_items(args: CallArgs<'_>) -> Result<Value> {
    Value::array(entries(args)?.into_iter().flat_map(|(key, value)| [key, value]).cloned().map(Ok))
}

fn params_map(named: Vec<(String, Tensor)>) -> Result<Value> {
    Value::map(named.into_iter().map(|(name, tensor)| Ok((Value::new(name)?, tensor.into()))))
}

fn load_params_file(args: CallArgs<'_>) -> Result<Value> {
    params_map(
        Weights::load(args.get::<&str>(0)?)?
            .iter()
            .map(|(name, tensor)| (name.to_owned(), tensor.clone()))
            .collect(),
    )
}

fn named_tensors(args: CallArgs<'_>) -> Result<Vec<(String, Tensor)>> {
    entries(args)?
        .into_iter()
        .map(|(name, tensor)| Ok((name.get()?, tensor.get()?)))
        .collect::<Result<_>>()
        .context(|| args.name)
}

fn save_params(args: CallArgs<'_>) -> Result<Value> {
    let mut bytes = Vec::new();
    params::write(&named_tensors(args)?, &mut bytes).map(|()| Value::from_bytes(&bytes))
}

fn save_params_file(args: CallArgs<'_>) -> Result<Value> {
    let (named, path) = (named_tensors(args)?, args.get::<&str>(1)?);
    file::replace(path.as_ref(), |out| params::write(&named, out))
        .map(super::nothing)
        .context(|| format!("saving weights to {path}"))
}
