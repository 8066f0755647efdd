//! Plain tables of the built-in functions, module loaders and back ends.
//!
//! Building a table neither enters a registry nor opens a driver.

mod containers;
mod debugging;
mod devices;
mod modules;
mod sets;
mod sort;
mod tensor_cache;
mod timing;
mod vm;
mod vm_shapes;

use crate::backend;
use crate::base::{DeviceKind, Result};
use crate::device::Backend;
use crate::function::registry::Origin;
use crate::function::{CallArgs, Callable, Function};
use crate::model::{graph, relax};
use crate::module::Generation::{Classic, Ffi};
use crate::module::blob::Loader;
use crate::module::const_loader;
use crate::module::device::formats;
use crate::object::{Value, ValueRef};

macro_rules! backend {
    ($kind:ident, $module:ident) => {{
        static BACKEND: Backend = Backend::new(DeviceKind::$kind, backend::$module::discover);
        &BACKEND
    }};
}

pub(crate) static BACKENDS: &[&Backend] = &[
    backend!(CPU, cpu),
    #[cfg(feature = "cuda")]
    backend!(CUDA, cuda),
    #[cfg(feature = "rocm")]
    backend!(ROCM, rocm),
    #[cfg(feature = "metal")]
    backend!(METAL, metal),
    #[cfg(feature = "opencl")]
    backend!(OPENCL, opencl),
    #[cfg(feature = "vulkan")]
    backend!(VULKAN, vulkan),
];

const DEVICE_MODULES: &[&str] = &["opencl", "vulkan", "cuda", "hip", "hsaco", "metal", "webgpu"];

pub(crate) static LOADERS: &[Loader] = &[
    Loader { generation: Ffi, kinds: &["relax.VMExecutable"], read: relax::read },
    Loader { generation: Ffi, kinds: DEVICE_MODULES, read: formats::read_ffi },
    Loader { generation: Ffi, kinds: &["const_loader"], read: const_loader::read },
    Loader { generation: Ffi, kinds: &["static_library"], read: const_loader::read_static_library },
    Loader {
        generation: Classic,
        kinds: &["GraphExecutorFactory", "GraphRuntimeFactory"],
        read: graph::read,
    },
    Loader { generation: Classic, kinds: DEVICE_MODULES, read: formats::read_classic },
    Loader { generation: Classic, kinds: &["const_loader", "metadata"], read: const_loader::read },
    Loader {
        generation: Classic,
        kinds: &["static_library"],
        read: const_loader::read_static_library,
    },
];

/// A name and a body.
type Entry = (&'static str, fn(CallArgs<'_>) -> Result<Value>);

/// Functions that are sound with any arguments.
const SAFE: &[&[Entry]] = &[
    containers::SAFE,
    debugging::SAFE,
    devices::SAFE,
    modules::SAFE,
    sets::SAFE,
    sort::SAFE,
    tensor_cache::SAFE,
    vm::SAFE,
    vm_shapes::SAFE,
];

/// Functions that load code, follow raw pointers, or reach other functions by name.
const UNSAFE: &[&[Entry]] =
    &[devices::UNSAFE, modules::UNSAFE, timing::UNSAFE, vm::UNSAFE, vm_shapes::UNSAFE];

struct Builtin(Entry);

impl Callable for Builtin {
    #[inline]
    fn call(&self, values: &[ValueRef<'_>]) -> Result<Value> {
        let (name, body) = self.0;
        body(CallArgs { name, values })
    }
}

pub(crate) fn functions() -> impl Iterator<Item = (&'static str, Function, Origin)> {
    let tables = [(SAFE, Origin::BuiltIn), (UNSAFE, Origin::Unsafe)].into_iter();
    let entries = tables.flat_map(|(tables, origin)| {
        tables.iter().copied().flatten().map(move |entry| (*entry, origin))
    });
    entries.map(|(entry, origin)| (entry.0, Function::from_callable(Builtin(entry)), origin))
}

/// The result of a built-in that only has an effect.
fn nothing<T>(_: T) -> Value {
    Value::NONE
}
