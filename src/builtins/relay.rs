//! How classic clients load a Relay program, and build and read its algebraic data.

use crate::base::{Result, error};
use crate::function::Rest;
use crate::function::registry::BuiltIns;
use crate::model::relay::{Executable, for_classic_client};
use crate::module::{Module, ModuleKind};
use crate::object::{Value, ValueRef};

pub(super) fn add(built_ins: &mut BuiltIns) {
    built_ins.add("runtime.Load_Executable", |bytecode: &[u8], library: Option<Module>| {
        library.unwrap_or_else(|| Module::inert("library")).with_bytecode(bytecode)
    });
    type Names = fn(&Executable) -> Vec<String>;
    let lists: [(_, _, Names); 2] = [
        ("runtime.GetNumOfGlobals", "runtime.GetGlobalFields", Executable::function_names),
        ("runtime.GetNumOfPrimitives", "runtime.GetPrimitiveFields", Executable::callees),
    ];
    for (count, item, names) in lists {
        built_ins.add(count, move |module: Module| {
            Executable::of(&module).map(|found| names(found).len())
        });
        built_ins.add(item, move |module: Module, index: i64| {
            Value::new(names(Executable::of(&module)?))?.view().item(index).cloned()
        });
    }

    built_ins
        .add("runtime.ADT", |tag: i64, fields: Rest<'_>| Value::adt(tag as i32, fields.each()));
    built_ins.add("runtime.Tuple", |fields: Rest<'_>| Value::adt(0, fields.each()));
    built_ins.add("runtime.GetADTTag", |data: ValueRef<'_>| record(&data).map(|(tag, _)| tag));
    built_ins.add("runtime.GetADTSize", |data: ValueRef<'_>| {
        record(&data).map(|(_, fields)| fields.len())
    });
    built_ins.add("runtime.GetADTFields", field);
}

fn record<'a>(data: &'a ValueRef<'_>) -> Result<(i32, &'a [Value])> {
    data.record().ok_or_else(|| data.mismatch("algebraic data"))
}

fn field(data: ValueRef<'_>, index: i64) -> Result<Value> {
    let (_, fields) = record(&data)?;
    let field = fields.get(index as usize).cloned();
    for_classic_client(
        field.ok_or_else(|| {
            error!(INDEX, "expected an index below {}, got {index}", fields.len())
        })?,
    )
}
