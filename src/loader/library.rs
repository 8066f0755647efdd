//! The module of a library's own functions.

use std::ffi::c_void;
use std::{mem, ptr, slice};

use crate::abi::classic::{self, ClassicKernel};
use crate::abi::lookup::LibraryContext;
use crate::base::{Reader, Result, cancel};
use crate::device::{EARLY_ALIGNMENT, KERNEL_ALIGNMENT};
use crate::function::adapt::{self, Copies, Recipient};
use crate::function::holdings::{Holdings, Holds};
use crate::function::{CallArgs, Callable, Function, SafeCall, call_safe};
use crate::module::{DOC_PREFIX, METADATA_PREFIX, Module, ModuleKind, Role};
use crate::module::{Generation, blob};
use crate::object::{Value, ValueKind, ValueRef, type_index};
use crate::parallel;
use crate::tensor::Tensor;

/// The name under which classic clients ask for a one-function library's function.
pub(super) const CLASSIC_ENTRY: &str = "__tvm_main__";

/// Where a library's functions are found.
pub(super) trait SymbolSource: Send + Sync + 'static {
    /// The address of a packed function in the generation's convention.
    fn code(&self, generation: Generation, name: &str) -> Option<usize>;

    fn names(&self, generation: Generation) -> Vec<String>;

    /// Where a function takes tensors, as far as that is known.
    fn tensor_parameters(&self, _name: &str) -> &[usize] {
        &[]
    }

    fn callees(&self) -> Vec<String> {
        Vec::new()
    }

    /// Called once, when the load has succeeded and before any of the functions can be.
    fn settle(&self) {}

    /// Whether it is certain that TVM's code generator made none of the functions.
    fn is_hand_written(&self) -> bool {
        false
    }

    /// Whether it is certain that classic kernels come from a TVM after 0.9.
    fn is_later_classic(&self) -> bool {
        false
    }
}

pub(super) struct Library {
    generation: Generation,
    symbols: Box<dyn SymbolSource>,
    copies: Copies,
}

impl Library {
    pub(super) fn create(
        generation: Generation,
        symbols: impl SymbolSource,
        copies: Copies,
    ) -> Module {
        let role = if copies == Copies::Forbidden { Role::ForbidsStaging } else { Role::Plain };
        Module::with_role(Self { generation, symbols: Box::new(symbols), copies }, role)
    }
}

impl ModuleKind for Library {
    fn kind(&self) -> &str {
        "library"
    }

    fn function(&self, this: &Module, name: &str) -> Result<Option<Function>> {
        let classic = self.generation == Generation::Classic;
        let entry = || {
            (classic && name == "main")
                .then(|| self.symbols.code(self.generation, CLASSIC_ENTRY))?
        };
        let Some(address) = self.symbols.code(self.generation, name).or_else(entry) else {
            return Ok(None);
        };
        let address = ptr::with_exposed_provenance::<()>(address);
        // SAFETY: whoever loaded the library vouched that its functions follow its convention.
        let entry = unsafe {
            match self.generation {
                Generation::Ffi => EntryPoint::Ffi(mem::transmute::<*const (), SafeCall>(address)),
                Generation::Classic => {
                    EntryPoint::Classic(mem::transmute::<*const (), ClassicKernel>(address))
                }
            }
        };
        let recipient = match self.generation {
            Generation::Classic if self.symbols.is_later_classic() => {
                Recipient::ClassicKernel(self.copies, KERNEL_ALIGNMENT)
            }
            Generation::Classic => Recipient::ClassicKernel(self.copies, EARLY_ALIGNMENT),
            Generation::Ffi if self.symbols.is_hand_written() => Recipient::HandWritten,
            Generation::Ffi => Recipient::Kernel(self.copies),
        };
        Ok(Some(Function::from_callable(Kernel {
            name: name.into(),
            tensors: self.symbols.tensor_parameters(name).into(),
            entry,
            recipient,
            is_sealed: this.import_table().is_sealed(),
            library: this.clone(),
        })))
    }

    fn function_names(&self) -> Vec<String> {
        let mut names = self.symbols.names(self.generation);
        names.retain(|name| !name.starts_with(DOC_PREFIX) && !name.starts_with(METADATA_PREFIX));
        names
    }

    fn callees(&self) -> Vec<String> {
        self.symbols.callees()
    }
}

#[derive(Clone, Copy)]
enum EntryPoint {
    Ffi(SafeCall),
    Classic(ClassicKernel),
}

struct Kernel {
    name: Box<str>,
    /// Generated code would read any object in these positions as a tensor.
    tensors: Box<[usize]>,
    entry: EntryPoint,
    recipient: Recipient<'static>,
    is_sealed: bool,
    /// Keeps the imports that the code calls.
    library: Module,
}

/// Whether the function is a library's, which its loader has vouched for.
pub(crate) fn is_compiled(function: &Function) -> bool {
    function.downcast::<Kernel>().is_some()
}

/// Whether a subscriber wants a span for each call of a kernel.
#[inline(always)]
pub(crate) fn are_kernels_traced() -> bool {
    tracing::enabled!(tracing::Level::DEBUG)
}

impl Kernel {
    fn expect_tensors(&self, args: &[ValueRef<'_>]) -> Result<()> {
        for &position in &self.tensors {
            if let Some(arg) = args.get(position).filter(|arg| {
                arg.raw.type_index >= type_index::MOVABLE_OBJECT && arg.kind() != ValueKind::Tensor
            }) {
                return Err(CallArgs { name: &self.name, values: args }
                    .at_fault(position, arg.mismatch("a tensor")));
            }
        }
        Ok(())
    }
}

/// A measure of the work that an argument brings. Weights are often only looked up.
#[inline]
fn weight_of(arg: &ValueRef<'_>) -> usize {
    match arg.object().and_then(Tensor::downcast) {
        Some(tensor) => tensor.byte_len() >> if tensor.storage().is_weight { 3 } else { 0 },
        None if matches!(arg.raw.type_index, type_index::TENSOR | type_index::TENSOR_POINTER) => {
            1 << 16
        }
        None => 0,
    }
}

impl Callable for Kernel {
    #[inline]
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        if !(self.is_sealed || cancel::is_possible()) {
            return self.run(args);
        }
        self.run_sized(args)
    }

    fn declare(&self, held: &mut Holdings) {
        self.library.declare(held);
    }
}

impl Kernel {
    #[inline(never)]
    fn run_sized(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        cancel::check()?;
        let bytes = args.iter().fold(0, |sum: usize, arg| sum.saturating_add(weight_of(arg)));
        parallel::with_kernel_of(bytes, self.is_sealed, || self.run(args))
    }

    #[inline(always)]
    fn run(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        let _span = are_kernels_traced()
            .then(|| tracing::debug_span!("kernel", name = &*self.name).entered());
        let check = || self.expect_tensors(args);
        // SAFETY: whoever loaded the library vouched for its calls.
        let native = |args: &[ValueRef<'_>]| unsafe {
            match self.entry {
                EntryPoint::Ffi(entry) => call_safe(entry, ptr::null_mut(), args),
                EntryPoint::Classic(entry) => classic::call_kernel(entry, args),
            }
        };
        match self.recipient {
            // The commonest gets code of its own, with the others' branches left out.
            Recipient::Kernel(copies) => {
                adapt::call_checking(args, Recipient::Kernel(copies), check, native)
            }
            other => adapt::call_checking(args, other, check, native),
        }
    }
}

/// A decoded library whose code does not know its module yet.
pub(super) struct Linked {
    root: Module,
    library: Module,
    generation: Generation,
    context: Option<*mut c_void>,
}

impl Linked {
    /// # Safety
    /// `context` is the library's context variable.
    pub(super) unsafe fn new(
        root: Module,
        library: Module,
        generation: Generation,
        context: Option<*mut c_void>,
    ) -> Self {
        Self { root, library, generation, context }
    }

    /// See [`SymbolSource::settle`].
    pub(super) fn settle(&self) {
        self.library.downcast::<Library>().inspect(|library| library.symbols.settle());
    }

    /// Makes this the module that the code finds its callees in, and gives the root of its tree.
    pub(super) fn adopt(&self) -> Module {
        if let Some(slot) = self.context {
            let context = LibraryContext::leak(self.generation, &self.library);
            // SAFETY: `new` was promised a pointer variable, which nothing has had a module to read.
            unsafe { slot.cast::<&LibraryContext>().write(context) };
        }
        self.root.clone()
    }
}

/// The root of the library's module tree, which is the library itself if it has no blob.
///
/// # Safety
/// `blob` is a length followed by that many bytes.
pub(super) unsafe fn read_mapped_blob(
    blob: Option<*mut c_void>,
    generation: Generation,
    library: &Module,
) -> Result<Module> {
    let Some(blob) = blob else { return Ok(library.clone()) };
    // SAFETY: the caller vouches that the length at `blob` counts the bytes after it. They are only
    // borrowed while the tree is decoded.
    let bytes = unsafe {
        slice::from_raw_parts(blob.cast::<u8>(), 8 + blob.cast::<usize>().read_unaligned())
    };
    Reader::decode(bytes, |reader| blob::read(generation, reader, library))
}
