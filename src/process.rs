//! Everything that is process-wide, and what `fork` does to it.
//!
//! The type says what a child finds:
//!
//! | Type | In the child |
//! |---|---|
//! | [`Lock`] | The same content. `fork` waits for the lock, so it is free. |
//! | [`Table`] | The same entries. The first write copies them to a fresh map. |
//! | [`SlowLock`] | Free, even if a thread of the parent held it. |
//! | [`Once`], `once_cell::race` | The value if it was finished; otherwise the child makes its own. |
//! | atomics | The same value, unless a comment says otherwise. |
//!
//! Each module here belongs to the layer of its name, and `tools/layers` lets no other use it. The
//! four constants are the only ways in which a layer reaches code above itself: it defines their
//! type, and this file fills them in.
//!
//! A GPU back end keeps its driver's handles beside its code, in a `Once`. No driver survives a fork.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use once_cell::race::{OnceBox, OnceRef};

use crate::base::{Device, Lock, Once, Result, SlowLock, THREAD_SLOTS, Table};
use crate::function::Function;
use crate::module::{Generation, Module};

pub(crate) mod base {
    use super::*;
    use crate::base::{Flag, Link};

    /// Every `Lock` that has been used, for `fork` to take.
    pub(crate) static ENROLLED_LOCKS: Lock<Vec<&'static Flag>> = Lock::new(Vec::new());
    /// Held while a `Table`, or a module's own list, is written to.
    pub(crate) static FORK_GATE: Lock<()> = Lock::new(());
    /// Higher in the child.
    pub(crate) static FORK_GENERATION: AtomicU32 = AtomicU32::new(0);
    #[cfg(unix)]
    pub(crate) static WATCHING_FORKS: once_cell::race::OnceBool = once_cell::race::OnceBool::new();
    pub(crate) static HASH_SEED: OnceBox<foldhash::SharedSeed> = OnceBox::new();
    /// Each slot's thread, or zero. In the child, lost threads' slots stay taken, or go to threads
    /// that are given the same stacks.
    pub(crate) static SLOT_OWNERS: [AtomicUsize; THREAD_SLOTS] =
        [const { AtomicUsize::new(0) }; THREAD_SLOTS];
    /// What native code may use for good.
    pub(crate) static KEPT: AtomicPtr<Link> = AtomicPtr::new(ptr::null_mut());
}

pub(crate) mod object {
    use super::*;
    use crate::object::slab::Lists;

    /// By thread slot. A list is whole after each store, so the child may inherit one.
    pub(crate) static FREE_LISTS: [Lists; THREAD_SLOTS] = [const { Lists::new() }; THREAD_SLOTS];

    /// Held while Rust code reads or changes any list or dictionary.
    pub(crate) static MUTABLE_CONTAINERS: SlowLock = SlowLock::new();

    /// Its address also tells this copy of packrt from any other in the process.
    pub(crate) static TYPES: Lock<Option<crate::object::types::TypeTable>> = Lock::new(None);
}

pub(crate) mod device {
    use super::*;
    use crate::device::cache::Store;
    use crate::device::pool::{Block, Stack};
    use crate::device::{Backend, DeviceState};

    pub(crate) const BACKENDS: &[Backend] = crate::backend::BUILT_IN;

    /// How opening each back end went.
    pub(crate) static DISCOVERED: [Once<Result<()>>; BACKENDS.len()] =
        [const { Once::new() }; BACKENDS.len()];
    /// Each has its pools, whose shards are `Lock`s. Only the CPU is usable in the child.
    pub(crate) static DEVICES: Lock<Vec<&'static DeviceState>> = Lock::new(Vec::new());
    /// The first of those by kind and index, so that a launch takes no lock.
    pub(crate) static FOUND: [[OnceRef<'static, DeviceState>; 16]; 16] =
        [const { [const { OnceRef::new() }; 16] }; 16];
    pub(crate) static HOST: OnceRef<'static, DeviceState> = OnceRef::new();
    /// By thread slot. In the child, a workspace that another thread was using stays lent.
    pub(crate) static WORKSPACE_STACKS: [Stack; THREAD_SLOTS] =
        [const { Stack::new() }; THREAD_SLOTS];
    /// How many workspaces that did not fit on a stack are held, by thread slot.
    pub(crate) static POOLED_WORKSPACES: [AtomicUsize; THREAD_SLOTS] =
        [const { AtomicUsize::new(0) }; THREAD_SLOTS];
    /// The workspaces of threads that are exiting or gone.
    pub(crate) static ORPHANED_WORKSPACES: Lock<Vec<Block>> = Lock::new(Vec::new());
    pub(crate) static PROGRAM_STORES: Lock<Option<Vec<Arc<dyn Store>>>> = Lock::new(None);
}

pub(crate) mod function {
    use super::*;
    use crate::function::registry::{BuiltIns, Registry};

    pub(crate) const ADD_BUILT_INS: fn(&mut BuiltIns) = crate::builtins::add_all;

    /// It holds a `Table`.
    pub(crate) static REGISTRY: OnceBox<Registry> = OnceBox::new();
    /// How many errors have been put in a thread's slot.
    pub(crate) static ERRORS_RAISED: AtomicU64 = AtomicU64::new(0);
}

pub(crate) mod parallel {
    use super::*;
    use crate::parallel::{Team, Threads};

    /// The child has no workers, so it replaces both at its first launch.
    pub(crate) static TEAM: AtomicPtr<Team> = AtomicPtr::new(ptr::null_mut());
    pub(crate) static THREADS: Lock<Threads> = Lock::new(Threads::NONE);
}

pub(crate) mod module {
    use super::*;
    use crate::module::blob::{ClassicLoader, Loader};

    pub(crate) const LOADERS: &[Loader] = crate::builtins::LOADERS;

    pub(crate) static CLASSIC_LOADERS: Table<String, ClassicLoader> = Table::new();
    /// Held from the search for a cycle until the import is added.
    pub(crate) static IMPORTING: SlowLock = SlowLock::new();
    /// What statically linked libraries register, before `main`.
    pub(crate) static SYSTEM_SYMBOLS: Table<(Generation, String), usize> = Table::new();
}

pub(crate) mod abi {
    use super::*;
    use crate::abi::classic::python::Interpreter;
    use crate::abi::ffi::TensorAllocator;
    use crate::abi::lookup::Lent;
    use crate::device::pool::Block;
    use crate::device::stream::Stream;

    pub(crate) const LOAD_FILE: unsafe fn(&[u8], &str) -> Result<Module> = crate::loader::load_any;

    /// Handles of built-ins by their address, and of forwarders that belong to no module.
    pub(crate) static LENT_FUNCTIONS: Table<(Generation, String, usize), Lent> = Table::new();
    /// Pointer variables that a host wants filled in each library.
    pub(crate) static HOST_SLOTS: Lock<Vec<(String, usize)>> = Lock::new(Vec::new());
    /// Handles that a thread is setting, with the fork generation, so that a child ignores them.
    pub(crate) static HANDLES_BEING_SET: Lock<Vec<(u32, usize)>> = Lock::new(Vec::new());
    pub(crate) static TENSOR_ALLOCATOR: Lock<TensorAllocator> = Lock::new(None);
    pub(crate) static PYTHON: Lock<Interpreter> = Lock::new(Interpreter::ABSENT);
    /// Streams that C code created, by handle.
    pub(crate) static STREAMS: Lock<Vec<(usize, Stream)>> = Lock::new(Vec::new());
    /// Memory that C code holds by address alone.
    pub(crate) static DATA_SPACES: Lock<BTreeMap<(Device, usize), Block>> =
        Lock::new(BTreeMap::new());
}

pub(crate) mod loader {
    use super::*;

    /// Libraries loaded in place, by a symbol's address, and whether they forbid staging.
    pub(crate) static IN_PLACE: Table<usize, (Module, bool)> = Table::new();
    pub(crate) static SYSTEM_MODULES: Table<(Generation, String), Module> = Table::new();
    /// The private copies of libraries that others depend on. Each is mapped once, and then found by name.
    #[cfg(target_os = "linux")]
    pub(crate) static HELPER_COPIES: Table<
        (std::path::PathBuf, crate::base::file::Stamp),
        Arc<crate::loader::CodeFile>,
    > = Table::new();
    /// How many memory files have been named.
    #[cfg(target_os = "linux")]
    pub(crate) static CODE_FILES: AtomicU64 = AtomicU64::new(0);
}

pub(crate) mod model {
    use super::*;
    use crate::model::Context;
    use crate::object::Native;

    /// Relax models' contexts, by the address that machine code is given.
    pub(crate) static CONTEXTS: Table<usize, Native<Context>> = Table::new();
}

pub(crate) mod builtins {
    use super::*;

    pub(crate) static TENSOR_CACHE: Table<String, crate::tensor::Tensor> = Table::new();
    /// What `ffi.ModuleGlobalsAdd` was given, by address.
    pub(crate) static KEPT_MODULES: Table<usize, Module> = Table::new();
    /// What `vm.builtin.register_py_func` was given.
    pub(crate) static CALLBACKS: Table<String, Function> = Table::new();
}
