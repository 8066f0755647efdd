//! How front ends build and read containers: `runtime.*` for classic ones, `ffi.*` for later ones.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::classic::ClassicObject;
use crate::base::{Context, Reader, Result, ensure, error, file};
use crate::function::registry::BuiltIns;
use crate::function::{Function, Rest};
use crate::object::{Extents, Value, ValueKind, ValueRef};
use crate::tensor::Tensor;
use crate::weights::{Weights, params};

/// `missing` is what a lookup gives in place of an error.
pub(super) fn add(built_ins: &mut BuiltIns, missing: Value) {
    built_ins.add("runtime.String", |text: &[u8]| as_classic_object(Value::from_text_bytes(text)));
    built_ins.add("runtime.GetFFIString", Value::from_text_bytes);
    built_ins.add("ffi.String", Value::from_text_bytes);
    built_ins.add("ffi.Bytes", Value::from_bytes);
    built_ins.add("runtime.ShapeTuple", shape);
    built_ins.add("ffi.Shape", shape);
    built_ins.add("runtime.GetShapeTupleSize", |shape: Extents<'_>| shape.0.len());
    built_ins.add("runtime.GetShapeTupleElem", shape_item);
    built_ins.add("runtime.Array", array);
    built_ins.add("ffi.Array", array);
    built_ins.add("runtime.ArraySize", <[Value]>::len);
    built_ins.add("ffi.ArraySize", <[Value]>::len);
    built_ins.add("runtime.ArrayGetItem", |array: ValueRef<'_>, index: i64| {
        array_item(array, index).and_then(as_classic_object)
    });
    built_ins.add("ffi.ArrayGetItem", array_item);
    built_ins.add("ffi.ArrayContains", contains);
    built_ins.add("runtime.Map", map);
    built_ins.add("ffi.Map", map);
    built_ins.add("runtime.MapSize", map_size);
    built_ins.add("ffi.MapSize", map_size);
    built_ins.add("runtime.MapCount", map_count);
    built_ins.add("ffi.MapCount", map_count);
    built_ins.add("runtime.MapGetItem", |map: ValueRef<'_>, key: ValueRef<'_>| {
        map_item(map, key).and_then(as_classic_object)
    });
    built_ins.add("ffi.MapGetItem", map_item);
    built_ins.add("ffi.MapGetItemOrMissing", move |map: ValueRef<'_>, key: ValueRef<'_>| {
        map.lookup(&key).map(|found| found.unwrap_or(&missing).clone())
    });
    built_ins.add("ffi.MapForwardIterFunctor", |map: ValueRef<'_>| {
        let entries = map.entries()?.into_iter();
        Ok(cursor(entries.map(|(key, value)| (key.clone(), value.clone())).collect()))
    });
    built_ins.add("runtime.MapItems", map_items);
    built_ins.add("runtime.LoadParams", load_params);
    built_ins.add("runtime.LoadParamsFromFile", load_params_file);
    built_ins.add("runtime.SaveParams", save_params);
    built_ins.add("runtime.SaveParamsToFile", save_params_file);
}

/// Classic containers hold only objects, so their clients expect a string as one.
fn as_classic_object(value: Value) -> Result<Value> {
    if value.kind() == ValueKind::String { ClassicObject::string_object(value) } else { Ok(value) }
}

fn shape(extents: Rest<'_>) -> Result<Value> {
    Ok(Value::shape(&extents.each().collect::<Result<Vec<_>>>()?))
}

fn shape_item(Extents(extents): Extents<'_>, index: i64) -> Result<i64> {
    let extent = extents.get(index as usize).copied();
    extent.ok_or_else(|| error!(INDEX, "expected an index below {}, got {index}", extents.len()))
}

pub(super) fn array(items: Rest<'_>) -> Result<Value> {
    Value::array(items.each())
}

pub(super) fn array_item(array: ValueRef<'_>, index: i64) -> Result<Value> {
    array.item(index).cloned()
}

pub(super) fn contains(items: &[Value], wanted: ValueRef<'_>) -> bool {
    items.iter().any(|item| item.view().is_same_as(&wanted))
}

/// A function that gives the current key for 0 and its value for 1. Any other number moves it on,
/// and gives whether an entry is left.
pub(super) fn cursor(entries: Vec<(Value, Value)>) -> Function {
    let position = AtomicUsize::new(0);
    Function::new(move |command: i64| {
        if command != 0 && command != 1 {
            return Value::new(position.fetch_add(1, Relaxed) + 1 < entries.len());
        }
        let entry = entries.get(position.load(Relaxed));
        let (key, value) = entry.ok_or_else(|| error!(INDEX, "the iterator has no entry left"))?;
        Ok(if command == 0 { key } else { value }.clone())
    })
}

fn map(flat: Rest<'_>) -> Result<Value> {
    Value::map(pairs(flat)?)
}

pub(super) fn pairs(flat: Rest<'_>) -> Result<impl Iterator<Item = Result<(Value, Value)>>> {
    let count = flat.len();
    ensure!(
        count.is_multiple_of(2),
        TYPE,
        "expected keys and values in turn, got {count} arguments"
    );
    Ok((0..count).step_by(2).map(move |at| Ok((flat.at(at)?, flat.at(at + 1)?))))
}

fn map_size(map: ValueRef<'_>) -> Result<usize> {
    map.map_len()
}

fn map_count(map: ValueRef<'_>, key: ValueRef<'_>) -> Result<i64> {
    Ok(map.lookup(&key)?.is_some().into())
}

fn map_item(map: ValueRef<'_>, key: ValueRef<'_>) -> Result<Value> {
    map.lookup(&key)?.cloned().ok_or_else(|| error!(KEY, "the map has no key {key:?}"))
}

fn map_items(map: ValueRef<'_>) -> Result<Value> {
    Value::array(map.entries()?.into_iter().flat_map(|(key, value)| [key, value]).cloned().map(Ok))
}

fn load_params(bytes: &[u8]) -> Result<Value> {
    let named = Reader::decode(bytes, params::read)?.into_iter();
    Value::map(named.map(|(name, tensor)| Ok((Value::new(name)?, tensor.into()))))
}

fn load_params_file(path: &str) -> Result<Value> {
    let weights = Weights::load(path)?;
    Value::map(weights.iter().map(|(name, tensor)| Ok((Value::new(name)?, tensor.clone().into()))))
}

fn named_tensors(map: ValueRef<'_>) -> Result<Vec<(String, Tensor)>> {
    map.entries()?.into_iter().map(|(name, tensor)| Ok((name.get()?, tensor.get()?))).collect()
}

fn save_params(map: ValueRef<'_>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    params::write(&named_tensors(map)?, &mut bytes).map(|()| bytes)
}

fn save_params_file(map: ValueRef<'_>, path: &str) -> Result<()> {
    let named = named_tensors(map)?;
    file::replace(path.as_ref(), |out| params::write(&named, out))
        .context(|| format!("saving weights to {path}"))
}
