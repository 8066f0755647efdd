//! The built-in functions and module loaders.

#[cfg(feature = "cblas")]
mod cblas;
mod containers;
#[cfg(feature = "cuda")]
mod cuda;
mod debugging;
mod devices;
mod modules;
mod mutable;
#[cfg(any(feature = "cblas", feature = "cuda"))]
mod products;
mod random;
mod reflection;
#[cfg(feature = "relay-vm")]
mod relay;
mod scope;
mod sets;
mod sort;
mod tensor_cache;
mod timing;
mod vm;
mod vm_shapes;

use crate::function::registry::BuiltIns;
use crate::model::{graph, relax};
use crate::module::Generation::{Classic, Ffi};
use crate::module::blob::Loader;
use crate::module::const_loader;
use crate::module::device::formats;

const DEVICE_MODULES: &[&str] = &["opencl", "vulkan", "cuda", "hip", "hsaco", "metal", "webgpu"];

pub(crate) const LOADERS: &[Loader] = &[
    Loader { generation: Ffi, kinds: &["relax.VMExecutable"], read: relax::read },
    Loader { generation: Ffi, kinds: DEVICE_MODULES, read: formats::read_ffi },
    Loader { generation: Ffi, kinds: &["const_loader"], read: const_loader::read },
    Loader { generation: Ffi, kinds: &["static_library"], read: const_loader::read_static_library },
    Loader {
        generation: Classic,
        kinds: &["GraphExecutorFactory", "GraphRuntimeFactory"],
        read: graph::read,
    },
    #[cfg(feature = "relay-vm")]
    Loader { generation: Classic, kinds: &["VMExecutable"], read: crate::model::relay::read },
    #[cfg(feature = "aot")]
    Loader { generation: Classic, kinds: &["AotExecutorFactory"], read: crate::model::aot::read },
    #[cfg(feature = "aot")]
    Loader {
        generation: Classic,
        kinds: &["metadata_module"],
        read: crate::model::aot::read_metadata_module,
    },
    #[cfg(feature = "classic-relax")]
    Loader {
        generation: Classic,
        kinds: &["relax.Executable", "relax.VMExecutable"],
        read: relax::read_classic,
    },
    Loader { generation: Classic, kinds: DEVICE_MODULES, read: formats::read_classic },
    Loader { generation: Classic, kinds: &["const_loader", "metadata"], read: const_loader::read },
    Loader {
        generation: Classic,
        kinds: &["static_library"],
        read: const_loader::read_static_library,
    },
];

pub(crate) fn add_all(built_ins: &mut BuiltIns) {
    let missing = reflection::marker();
    containers::add(built_ins, missing.clone());
    #[cfg(feature = "cuda")]
    cuda::add(built_ins);
    debugging::add(built_ins);
    devices::add(built_ins);
    modules::add(built_ins);
    mutable::add(built_ins, missing.clone());
    reflection::add(built_ins, missing);
    #[cfg(feature = "cblas")]
    cblas::add(built_ins);
    random::add(built_ins);
    #[cfg(feature = "relay-vm")]
    relay::add(built_ins);
    sets::add(built_ins);
    sort::add(built_ins);
    tensor_cache::add(built_ins);
    timing::add(built_ins);
    vm::add(built_ins);
    vm_shapes::add(built_ins);
    // TVM writes these in Python, and its package registers them when it is imported.
    built_ins.give_way(&[
        "relax.run.assert_op",
        "relax.run.print",
        "relax.run.shape_to_tensor",
        "relax.run.unique",
        "vm.builtin.debug_print",
    ]);
}
