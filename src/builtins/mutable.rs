//! How front ends build, read and change lists and dictionaries.

use std::ops::Range;

use super::containers::{contains, cursor, pairs};
use crate::base::{Result, error};
use crate::function::Rest;
use crate::function::registry::BuiltIns;
use crate::object::{Dict, List, Value, ValueRef};

/// `missing` is what a lookup gives in place of an error.
pub(super) fn add(built_ins: &mut BuiltIns, missing: Value) {
    type Any<'a> = ValueRef<'a>;
    built_ins.add("ffi.List", |items: Rest<'_>| Value::list(items.each().collect::<Result<_>>()?));
    built_ins.add("ffi.ListSize", |this: Any<'_>| list(&this).map(List::len));
    built_ins.add("ffi.ListGetItem", |this: Any<'_>, index: i64| list(&this)?.get(index));
    built_ins.add("ffi.ListContains", |this: Any<'_>, item: Any<'_>| {
        list(&this).map(|list| contains(&list.to_vec(), item))
    });
    built_ins.add("ffi.ListSetItem", |this: Any<'_>, index: i64, item: Value| {
        list(&this)?.splice(|len| List::place(index, len), vec![item]).map(drop)
    });
    built_ins.add("ffi.ListAppend", |this: Any<'_>, item: Value| {
        list(&this)?.splice(|len| Ok(len..len), vec![item]).map(drop)
    });
    built_ins.add("ffi.ListInsert", |this: Any<'_>, index: i64, item: Value| {
        list(&this)?.splice(|_| range(index, index), vec![item]).map(drop)
    });
    built_ins.add("ffi.ListPop", pop);
    built_ins.add("ffi.ListErase", |this: Any<'_>, index: i64| pop(this, index).map(drop));
    built_ins.add("ffi.ListEraseRange", |this: Any<'_>, start: i64, end: i64| {
        replace(this, start, end, Vec::new())
    });
    built_ins.add("ffi.ListReplaceSlice", replace);
    built_ins.add("ffi.ListClear", |this: Any<'_>| {
        list(&this)?.splice(|len| Ok(0..len), Vec::new()).map(drop)
    });
    built_ins.add("ffi.ListReverse", |this: Any<'_>| list(&this).map(List::reverse));
    // Only a hint.
    built_ins.add("ffi.ListReserve", |this: Any<'_>, _: i64| list(&this).map(drop));

    built_ins.add("ffi.Dict", |flat: Rest<'_>| Value::dict(pairs(flat)?));
    built_ins.add("ffi.DictSize", |this: Any<'_>| dict(&this).map(Dict::len));
    built_ins.add("ffi.DictCount", |this: Any<'_>, key: Any<'_>| {
        dict(&this)?.get(&key).map(|found| i64::from(found.is_some()))
    });
    built_ins.add("ffi.DictGetItem", |this: Any<'_>, key: Any<'_>| {
        dict(&this)?.get(&key)?.ok_or_else(|| error!(KEY, "the dictionary has no key {key:?}"))
    });
    built_ins.add("ffi.DictGetItemOrMissing", move |this: Any<'_>, key: Any<'_>| {
        dict(&this)?.get(&key).map(|found| found.unwrap_or_else(|| missing.clone()))
    });
    built_ins.add("ffi.DictSetItem", |this: Any<'_>, key: Value, value: Value| {
        dict(&this)?.insert(&key, &value).map(drop)
    });
    built_ins
        .add("ffi.DictErase", |this: Any<'_>, key: Any<'_>| dict(&this)?.remove(&key).map(drop));
    built_ins.add("ffi.DictClear", |this: Any<'_>| {
        let dict = dict(&this)?;
        dict.to_vec().iter().try_for_each(|(key, _)| dict.remove(key.view()).map(drop))
    });
    // The cursor copies the entries, so Python's `popitem` limits it with a count, which is our own.
    built_ins.add("ffi.DictForwardIterFunctor", |this: Any<'_>, rest: Rest<'_>| {
        let most = if rest.is_empty() { usize::MAX } else { rest.at(0)? };
        Ok(cursor(dict(&this)?.first(most)))
    });
}

fn list<'a>(value: &'a ValueRef<'_>) -> Result<List<'a>> {
    value.as_list().ok_or_else(|| value.mismatch("ffi.List"))
}

fn dict<'a>(value: &'a ValueRef<'_>) -> Result<Dict<'a>> {
    value.as_dict().ok_or_else(|| value.mismatch("ffi.Dict"))
}

fn range(start: i64, end: i64) -> Result<Range<usize>> {
    let unsigned = |index: i64| {
        usize::try_from(index)
            .map_err(|_| error!(INDEX, "expected an index of 0 or more, got {index}"))
    };
    Ok(unsigned(start)?..unsigned(end)?)
}

fn pop(this: ValueRef<'_>, index: i64) -> Result<Option<Value>> {
    Ok(list(&this)?.splice(|len| List::place(index, len), Vec::new())?.pop())
}

fn replace(this: ValueRef<'_>, start: i64, end: i64, items: Vec<Value>) -> Result<()> {
    list(&this)?.splice(|_| range(start, end), items).map(drop)
}
