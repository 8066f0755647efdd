//! The kinds of native code, and what each assumes of the tensors that it is given.

use crate::base::{Device, FastMap, Result};
use crate::device::{KERNEL_ALIGNMENT, cuda_like};
use crate::object::Value;
use crate::tensor::{Tensor, TensorRef};

/// What is being called, which decides what it must be given.
#[derive(Clone, Copy)]
pub(crate) enum Recipient<'a> {
    /// A C function that was registered at run time. It gets every writable tensor as it is.
    Callback,
    /// A library's hand-written tvm-ffi function. It may keep a tensor, so it gets no copy of a
    /// writable one.
    HandWritten,
    /// A generated tvm-ffi kernel, which assumes alignment and checks strides.
    Kernel(Copies),
    /// A device kernel, which assumes alignment and may ignore strides.
    DeviceKernel,
    /// A classic kernel, which may ignore strides too, and assumes the given alignment.
    ClassicKernel(Copies, usize),
    /// A graph, which never writes to its inputs and moves them between devices itself.
    Graph(Copies),
    /// Relax bytecode. It takes tuples apart, and each of its kernel calls claims what it uses.
    Bytecode(Copies, &'a Homes),
    /// Bytecode from `packrt-compile`, which neither changes an input nor returns one.
    Described(Copies, &'a Homes),
    /// A Relax program in machine code, which calls its kernels directly.
    CompiledProgram(Copies, &'a Homes),
}

/// Whether a misaligned, strided or read-only tensor may be copied for the call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copies {
    Allowed,
    Forbidden,
}

/// The devices on which a model's function wants its tensors.
pub(crate) struct Homes {
    /// By parameter: that of each tensor in it, depth first.
    declared: FastMap<usize, Vec<Device>>,
    otherwise: Device,
    all_on_host: bool,
}

impl Homes {
    pub(crate) fn new(declared: FastMap<usize, Vec<Device>>, otherwise: Device) -> Self {
        let all_on_host =
            declared.values().flatten().chain([&otherwise]).all(|home| home.is_host());
        Self { declared, otherwise, all_on_host }
    }

    pub(crate) fn of(&self, parameter: usize, tensor: usize) -> Device {
        let declared = self.declared.get(&parameter).and_then(|homes| homes.get(tensor));
        *declared.unwrap_or(&self.otherwise)
    }
}

impl<'a> Recipient<'a> {
    /// Whether native code reaches the memory directly, so that slices must be ruled out.
    #[inline(always)]
    pub(super) fn claims(self) -> bool {
        !matches!(self, Self::Graph(_) | Self::Bytecode(..) | Self::Described(..))
    }

    /// Whether it might write to `tensor`, which must not change.
    #[inline(always)]
    pub(super) fn endangers(self, tensor: &Tensor) -> bool {
        tensor.needs_protection() && !matches!(self, Self::Graph(_))
    }

    #[inline(always)]
    pub(super) fn alignment(self) -> usize {
        if let Self::ClassicKernel(_, alignment) = self { alignment } else { KERNEL_ALIGNMENT }
    }

    #[inline(always)]
    pub(super) fn accepts_layout(self, tensor: TensorRef<'_>) -> bool {
        tensor.is_kernel_ready()
            && (self.alignment() == KERNEL_ALIGNMENT || tensor.has_alignment(self.alignment()))
    }

    /// `None` if it assumes nothing of a tensor's layout.
    pub(super) fn copies(self) -> Option<Copies> {
        match self {
            Self::Callback | Self::HandWritten => None,
            Self::DeviceKernel => Some(Copies::Allowed),
            Self::Kernel(copies) | Self::ClassicKernel(copies, _) | Self::Graph(copies) => {
                Some(copies)
            }
            Self::Bytecode(copies, _)
            | Self::Described(copies, _)
            | Self::CompiledProgram(copies, _) => Some(copies),
        }
    }

    /// Whether it keeps its arguments in registers, and takes tuples apart.
    pub(super) fn is_model(self) -> bool {
        matches!(
            self,
            Self::Graph(_) | Self::Bytecode(..) | Self::Described(..) | Self::CompiledProgram(..)
        )
    }

    /// Whether it changes the thread's CUDA or ROCm device only through `__tvm_set_device`.
    fn is_generated(self) -> bool {
        matches!(self, Self::Kernel(_) | Self::DeviceKernel | Self::ClassicKernel(..))
    }

    /// Runs it with the device of its tensors, or else that of its model, as the thread's current one.
    #[inline(always)]
    pub(super) fn run(
        self,
        gpu: Option<Device>,
        native: impl FnOnce() -> Result<Value>,
    ) -> Result<Value> {
        match gpu.or(self.uploads().map(|homes| homes.otherwise)) {
            Some(device) => cuda_like::with_current(device, self.is_generated(), native),
            None => native(),
        }
    }

    /// Where host tensors go, if any may have to leave the host.
    #[inline(always)]
    pub(super) fn uploads(self) -> Option<&'a Homes> {
        match self {
            Self::Bytecode(_, homes)
            | Self::Described(_, homes)
            | Self::CompiledProgram(_, homes) => Some(homes).filter(|homes| !homes.all_on_host),
            _ => None,
        }
    }
}
