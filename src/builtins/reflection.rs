//! What C++ classes and tvm-ffi's clients ask about types and functions.

use crate::base::Result;
use crate::class::{Class, FromFields};
use crate::function::Rest;
use crate::function::registry::{self, BuiltIns};
use crate::object::{Body, Ref, Value, ValueRef, type_index, types};

struct Marker;

// SAFETY: the root class has no fields, and nothing else is made with its index.
unsafe impl Body for Marker {
    const TYPE_INDEX: i32 = type_index::OBJECT;
}

/// An object that only stands for itself.
pub(super) fn marker() -> Value {
    Value::from_object(Ref::new(Marker).into_object())
}

pub(super) fn add(built_ins: &mut BuiltIns, missing: Value) {
    let names_follow = marker();
    let shared = names_follow.clone();
    built_ins.add("ffi.GetInvalidObject", move || missing.clone());
    built_ins.add("ffi.GetKwargsObject", move || shared.clone());
    built_ins.add("ffi._RegisterFFIInit", move |index: i32| {
        FromFields { class: Class::at(index)?, names_follow: names_follow.clone() }.register()
    });
    built_ins.add_verbatim("ffi.MakeObjectFromPackedArgs", make_object);
    built_ins.add("ffi.GetRegisteredTypeKeys", || {
        Value::new(types::indices().into_iter().filter_map(types::key).collect::<Vec<_>>())
    });
    built_ins.add("ffi.GetGlobalFuncMetadata", |name: &str| {
        let labels = registry::labels(name)?;
        Ok(Value::from_text_bytes(labels.as_ref().map_or(b"", |labels| labels.metadata())))
    });
    // They get round a class's own constructor.
    built_ins.restrict_to_native_callers(&["ffi._RegisterFFIInit", "ffi.MakeObjectFromPackedArgs"]);
}

fn make_object(class: ValueRef<'_>, named: Rest<'_>) -> Result<Value> {
    let class = class.get().map_or_else(|_| Class::get(class.get()?), Class::at)?;
    class.assemble(&[], &named, true)
}
