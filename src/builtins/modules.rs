//! Modules and the registry, as front ends reach them.

use std::path::Path;
use std::sync::Arc;

use super::{Entry, nothing};
use crate::base::{Context, Device, Result, ensure, file};
use crate::function::{CallArgs, Function, registry};
use crate::model::graph::{self, Graph, GraphModel};
use crate::module::Generation;
use crate::module::Module;
use crate::module::device::formats;
use crate::object::{Value, ValueKind};

pub(super) const SAFE: &[Entry] = &[
    ("runtime.ModuleGetTypeKey", kind),
    ("ffi.ModuleGetKind", kind),
    ("runtime.ModuleGetSource", source),
    ("ffi.ModuleInspectSource", source),
    ("runtime.ModuleImplementsFunction", implements),
    ("ffi.ModuleImplementsFunction", implements),
    ("runtime.ModuleImportsSize", |args| Value::new(args.get::<Module>(0)?.imports().len())),
    ("runtime.ModuleGetImport", import_at),
    ("runtime.ModuleSaveToFile", save),
    // Every module here can run, and none can be embedded in a library again.
    ("runtime.ModuleGetPropertyMask", |args| args.get::<Module>(0).map(|_| Value::int(0b10))),
    ("ffi.ModuleGetFunction", |args| Value::new(find(args)?)),
    ("ffi.ModuleImportModule", |args| args.get::<Module>(0)?.import(&args.get(1)?).map(nothing)),
    ("ffi.FunctionRemoveGlobal", |args| Value::new(registry::remove(args.get(0)?))),
    ("ffi.FunctionListGlobalNamesFunctor", list_globals),
    ("tvm.graph_executor.create", create_graph_executor),
];

pub(super) const UNSAFE: &[Entry] = &[
    ("runtime.ModuleLoadFromFile", load),
    ("ffi.ModuleLoadFromFile", load),
    ("runtime.SystemLib", |args| system(args, Generation::Classic)),
    ("ffi.SystemLib", |args| system(args, Generation::Ffi)),
];

fn kind(args: CallArgs<'_>) -> Result<Value> {
    Value::new(args.get::<Module>(0)?.kind())
}

fn source(args: CallArgs<'_>) -> Result<Value> {
    Value::new(args.get::<Module>(0)?.source())
}

/// Only source can be saved: a library's own file is not kept.
fn save(args: CallArgs<'_>) -> Result<Value> {
    let (source, path) =
        (args.get::<Module>(0)?.source().context(|| args.name)?, args.get::<&str>(1)?);
    file::replace(path.as_ref(), |out| Ok(out.write_all(source.as_bytes())?))
        .map(nothing)
        .context(|| format!("saving {path}"))
}

fn find(args: CallArgs<'_>) -> Result<Option<Function>> {
    args.get::<Module>(0)?.find(args.get(1)?, args.optional(2)?.unwrap_or(false))
}

fn implements(args: CallArgs<'_>) -> Result<Value> {
    Value::new(find(args)?.is_some())
}

fn import_at(args: CallArgs<'_>) -> Result<Value> {
    Value::new(args.get::<Module>(0)?.imports())?
        .view()
        .item(args.get(1)?)
        .cloned()
        .context(|| args.name)
}

/// A function that gives the number of names for -1, and otherwise the name at an index.
fn list_globals(_: CallArgs<'_>) -> Result<Value> {
    let names = registry::names();
    let (count, names) = (names.len(), Value::new(names)?);
    Ok(Function::new(
        move |index: i64| {
            if index < 0 { Value::new(count) } else { names.view().item(index).cloned() }
        },
    )
    .into())
}

/// Takes a path and perhaps a format, which is otherwise the file's extension.
fn load(args: CallArgs<'_>) -> Result<Value> {
    #[cfg(unix)]
    let path: &Path =
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(args.get(0)?).as_ref();
    #[cfg(not(unix))]
    let path = Path::new(args.get::<&str>(0)?);
    let stated = args.optional::<&str>(1)?.filter(|format| !format.is_empty());
    let format = stated.or_else(|| path.extension()?.to_str()).unwrap_or_default();
    let registered = ["runtime.module.loadfile_", "ffi.Module.load_from_file."]
        .iter()
        .find_map(|prefix| registry::lookup(format!("{prefix}{format}").as_bytes()));
    if let Some(loader) = registered {
        return loader.call((args.get::<&str>(0)?, format));
    } else if formats::target_of(format).is_ok() {
        return formats::read_file(path, format)
            .map(Value::from)
            .context(|| format!("loading {}", path.display()));
    }
    let is_library = stated.is_none_or(|format| ["so", "dll", "dylib", "dso"].contains(&format));
    ensure!(
        is_library,
        UNSUPPORTED,
        "loading {}: no loader knows the format `{format}`",
        path.display()
    );
    // SAFETY: only native callers reach this, and they vouch for the library.
    unsafe { Module::load(path) }.map(Value::from)
}

/// Prefers a library of either generation that has registered under the prefix.
fn system(args: CallArgs<'_>, generation: Generation) -> Result<Value> {
    let prefix = args.optional(0)?.unwrap_or_default();
    // SAFETY: only native callers reach this, and they vouch for what is linked in.
    unsafe {
        Module::system_of(
            crate::loader::system_generation(prefix, generation).unwrap_or(generation),
            prefix,
        )
    }
    .map(Value::from)
}

/// Takes the JSON, the library, perhaps a function that finds linked weights, and then the type
/// and id of each device.
fn create_graph_executor(args: CallArgs<'_>) -> Result<Value> {
    let first = if args.at(2)?.kind() == ValueKind::Int { 2 } else { 3 };
    let lookup: Option<Function> = if first == 3 { args.get(2)? } else { None };
    let devices = (first..args.len())
        .step_by(2)
        .map(|at| Ok(Device::from_c(args.get(at)?, args.get(at + 1)?)))
        .collect::<Result<Vec<_>>>()?;
    let (json, library) = (args.get(0)?, args.get(1)?);
    let model = Graph::parse(json).and_then(|graph| match &lookup {
        Some(lookup) => GraphModel::link_with(Arc::new(graph), &library, &devices, lookup),
        None => GraphModel::link(Arc::new(graph), &library, &devices),
    });
    model.and_then(graph::executor::create).map(Value::from).context(|| args.name)
}
