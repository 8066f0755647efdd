//! Turns a packed call into a checked launch.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use once_cell::race::OnceBox;
use smallvec::SmallVec;

use super::direct::Direct;
use super::kernels::{Code, LoadedKernel};
use super::limits::explain_limits;
use crate::base::{Context, DataType, Device, DeviceKind, Result, ensure, error, fail};
use crate::device::stream::Stream;
use crate::device::{Address, Descriptor, DeviceState, KernelArgument, Launch, cuda_like};
use crate::function::adapt::{self, Recipient};
use crate::function::{CallArgs, Callable, SafeCall, call_from_c};
use crate::object::{RawValue, Value, ValueKind, ValueRef, type_index as ty};
use crate::tensor::TensorRef;

thread_local!(static SELECTED: Cell<Device> = const { Cell::new(Device::CPU) });

/// Sets the device for this thread's launches whose buffers are bare pointers, and for native code.
#[inline]
pub(crate) fn select_device(device: Device) -> Result<()> {
    DeviceState::of(device)?.cuda_like.map_or(Ok(()), cuda_like::select)?;
    SELECTED.set(device);
    Ok(())
}

/// The device of that kind that host code has selected, or else the first.
#[inline]
pub(crate) fn selected_device(kind: DeviceKind) -> Device {
    Some(SELECTED.get()).filter(|device| device.kind() == kind).unwrap_or(Device::new(kind, 0))
}

/// Whether a subscriber wants a span for each launch.
#[inline(always)]
pub(crate) fn are_launches_traced() -> bool {
    tracing::enabled!(tracing::Level::TRACE)
}

// Where each launch tag's integer goes in a list of them all. The first four have three axes.
const GRID: usize = 0;
const BLOCK: usize = 3;
const CLUSTER: usize = 6;
const PREFERRED_CLUSTER: usize = 9;
const SHARED_MEMORY: usize = 12;

pub(super) struct Launcher {
    code: Arc<Code>,
    place: (usize, usize),
    name: Box<str>,
    parameters: Box<[DataType]>,
    tags: Vec<usize>,
    has_clusters: [bool; 2],
    cooperative: bool,
    programmatic_dependency: bool,
    has_required_block: bool,
    direct: Option<Direct>,
    loaded: Loaded,
}

/// The kernel on each device that has run it: a list that only grows, and is read without a lock.
#[derive(Default)]
struct Loaded(OnceBox<(LoadedKernel, Loaded)>);

impl Loaded {
    #[inline]
    fn find(&self, device: Device) -> Option<&LoadedKernel> {
        let all = std::iter::successors(self.0.get(), |(_, rest)| rest.0.get());
        all.map(|(kernel, _)| kernel).find(|kernel| kernel.device_state.device == device)
    }
}

impl Launcher {
    pub(super) fn new(code: Arc<Code>, place: (usize, usize)) -> Result<Self> {
        let (mut tags, mut cooperative, mut programmatic_dependency) = (Vec::new(), false, false);
        let (signature, mut has_required_block) = (&code.programs[place.0].kernels[place.1], false);
        for tag in &signature.launch_tags {
            let (family, detail) = tag.split_once('.').unwrap_or((tag, ""));
            match (family, detail, ["x", "y", "z"].iter().position(|axis| *axis == detail)) {
                ("blockIdx", _, Some(axis)) => tags.push(GRID + axis),
                ("threadIdx", _, Some(axis)) => tags.push(BLOCK + axis),
                ("clusterCtaIdx", _, Some(axis)) => tags.push(CLUSTER + axis),
                ("preferredClusterCtaIdx", _, Some(axis)) => tags.push(PREFERRED_CLUSTER + axis),
                ("tir" | "tirx", "use_dyn_shared_memory", _) => tags.push(SHARED_MEMORY),
                ("tir" | "tirx", "use_cooperative_launch", _) => cooperative = true,
                ("tir" | "tirx", "use_required_block_dimension", _) => has_required_block = true,
                // The spelling is TVM's.
                ("tir" | "tirx", "use_programtic_dependent_launch", _) => {
                    programmatic_dependency = true
                }
                _ => fail!(UNSUPPORTED, "the launch tag `{tag}` is not supported"),
            }
        }
        let has_clusters = [CLUSTER, PREFERRED_CLUSTER]
            .map(|first| tags.iter().any(|tag| (first..first + 3).contains(tag)));
        let portable = !cooperative && has_clusters == [false; 2];
        let target = code.target;
        ensure!(
            portable || [DeviceKind::CUDA, DeviceKind::ROCM].contains(&target),
            UNSUPPORTED,
            "{target} has no cooperative or cluster launch"
        );
        ensure!(
            target == DeviceKind::CUDA
                || !(has_required_block || signature.parameters.contains(&DataType::TENSOR_MAP)),
            UNSUPPORTED,
            "{target} has no tensor maps or required block dimensions"
        );
        let has_flags = cooperative || programmatic_dependency || has_required_block;
        Ok(Self {
            direct: Direct::new(&signature.parameters, &tags)
                .filter(|_| target == DeviceKind::CUDA && !has_flags),
            name: signature.name.as_str().into(),
            parameters: signature.parameters.as_slice().into(),
            code,
            place,
            tags,
            has_clusters,
            cooperative,
            programmatic_dependency,
            has_required_block,
            loaded: Loaded::default(),
        })
    }

    /// Compiles the kernel for its first launch, unless the device could not run that anyway.
    #[cold]
    fn load(&self, device: Device, launch: &Launch<'_>) -> Result<&LoadedKernel> {
        explain_limits(launch, device, None)?;
        let (load, mut list) = (|| self.code.load(device, self.place), &self.loaded);
        loop {
            let (kernel, rest) =
                list.0.get_or_try_init(|| load().map(|new| Box::new((new, Loaded::default()))))?;
            if kernel.device_state.device == device {
                return Ok(kernel);
            }
            list = rest;
        }
    }

    /// With `IS_PLAIN`, no value is an object, as when host code calls.
    #[inline(always)]
    fn launch<const IS_PLAIN: bool>(&self, values: &[ValueRef<'_>]) -> Result<()> {
        let (name, parameters) = (&*self.name, &*self.parameters);
        let args = CallArgs { name, values };
        args.expect_len(parameters.len() + self.tags.len())?;
        let target = self.code.target;
        let device = if IS_PLAIN { selected_device(target) } else { device_for(target, values) };
        let (mut few, mut many) = ([KernelArgument::Bits32(0); 8], Vec::new());
        let arguments = few.get_mut(..parameters.len()).unwrap_or_else(|| {
            many.resize(parameters.len(), KernelArgument::Bits32(0));
            &mut many
        });
        let mut buffer_lens = Lens::new();
        for (position, (place, (dtype, value))) in
            arguments.iter_mut().zip(parameters.iter().zip(values)).enumerate()
        {
            let RawValue { type_index, payload, .. } = value.raw;
            *place = match (*dtype, type_index) {
                (DataType::HANDLE, ty::POINTER) if !device.uses_descriptors() => {
                    KernelArgument::Buffer(Address { handle: value.raw.pointer(), offset: 0 })
                }
                (DataType::I64, ty::INT) => KernelArgument::Bits64(payload),
                (DataType::I32, ty::INT) if payload >> 31 == 0 => {
                    KernelArgument::Bits32(payload as u32)
                }
                _ => pack(*dtype, value, device, &mut buffer_lens)
                    .map_err(|cause| args.at_fault(position, cause))?,
            };
        }
        let mut sizes = [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0];
        for (position, tag) in (parameters.len()..).zip(&self.tags) {
            // As in TVM, an extent of zero counts as one; such kernels guard their accesses.
            sizes[*tag] = args.get::<usize>(position)?.max(usize::from(*tag != SHARED_MEMORY));
        }
        if sizes[SHARED_MEMORY] > 0 && self.code.is_from_our_compiler() {
            // Such a kernel asks for all that it could use, and is compiled for what there is.
            sizes[SHARED_MEMORY] = sizes[SHARED_MEMORY].min(device.info()?.max_shared_memory);
        }
        let axes = |first: usize| [sizes[first], sizes[first + 1], sizes[first + 2]];
        let launch = Launch {
            arguments,
            grid: axes(GRID),
            block: axes(BLOCK),
            shared_memory: sizes[SHARED_MEMORY],
            cluster: self.has_clusters[0].then(|| axes(CLUSTER)),
            preferred_cluster: self.has_clusters[1].then(|| axes(PREFERRED_CLUSTER)),
            cooperative: self.cooperative,
            programmatic_dependency: self.programmatic_dependency,
            has_required_block: self.has_required_block,
            buffer_lens: &buffer_lens,
        };
        match are_launches_traced() {
            true => tracing::trace_span!("launch", kernel = name, %device)
                .in_scope(|| self.enqueue(device, &launch)),
            false => self.enqueue(device, &launch),
        }
        .context(|| format!("the kernel `{name}`"))
    }

    #[inline(always)]
    fn enqueue(&self, device: Device, launch: &Launch<'_>) -> Result<()> {
        let kernel = match self.loaded.find(device) {
            Some(kernel) => kernel,
            None => self.load(device, launch)?,
        };
        if !kernel.limits.allow(launch) {
            explain_limits(launch, device, kernel.api().max_threads_per_block())?;
        }
        // SAFETY: the arguments were packed to match the signature, and the module's maker
        // vouched for the kernel's code.
        Stream::current_on(kernel.device_state)?
            .enqueue("launching", |api| unsafe { api.launch(kernel.api(), launch) })
    }
}

impl Callable for Launcher {
    /// It claims its own tensors and returns nothing, so a library's code may call it directly.
    const FROM_C: Option<SafeCall> = Some(call_from_c::<Self>);

    #[inline(always)]
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        if let Some(direct) = &self.direct
            && !are_launches_traced()
            && let Some(kernel) = self.loaded.find(selected_device(DeviceKind::CUDA))
            // SAFETY: `direct` was made for this kernel, whose code the module's maker vouched for.
            && let Some(outcome) = unsafe { direct.launch(kernel, args) }
        {
            return outcome.context(|| format!("the kernel `{}`", self.name)).map(|()| Value::NONE);
        }
        self.call_in_general(args)
    }
}

impl Launcher {
    #[inline(never)]
    fn call_in_general(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        if args.iter().all(|arg| arg.raw.type_index < ty::TENSOR_POINTER) {
            return self.launch::<true>(args).map(|()| Value::NONE);
        }
        self.call_with_tensors(args)
    }

    #[inline(never)]
    fn call_with_tensors(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        adapt::call(args, Recipient::DeviceKernel, |args| {
            self.launch::<false>(args).map(|()| Value::NONE)
        })
    }
}

/// The device of the first tensor, or else the one that host code has selected.
fn device_for(kind: DeviceKind, args: &[ValueRef<'_>]) -> Device {
    let mut tensors = args.iter().filter(|arg| arg.kind() == ValueKind::Tensor);
    let named = tensors.next().and_then(|arg| arg.get().ok().map(TensorRef::device));
    named.filter(|named| named.kind() == kind).unwrap_or_else(|| selected_device(kind))
}

type Lens = SmallVec<[usize; 16]>;

/// A buffer's length is added to `lens` if its handle is opaque.
#[inline(never)]
fn pack(
    dtype: DataType,
    value: &ValueRef<'_>,
    device: Device,
    lens: &mut Lens,
) -> Result<KernelArgument> {
    let narrow = || {
        let number: i64 = value.get()?;
        let fits = (i64::from(i32::MIN)..=i64::from(u32::MAX)).contains(&number);
        fits.then_some(number as u32).ok_or_else(|| error!(VALUE, "expected {dtype}, got {number}"))
    };
    Ok(match dtype {
        DataType::I32 | DataType::U32 => KernelArgument::Bits32(narrow()?),
        DataType::I64 | DataType::U64 => KernelArgument::Bits64(value.get::<i64>()? as u64),
        DataType::F32 => KernelArgument::Bits32(value.get::<f32>()?.to_bits()),
        DataType::F64 => KernelArgument::Bits64(value.get::<f64>()?.to_bits()),
        DataType::TENSOR_MAP => {
            let handle = value.get::<*mut c_void>()?;
            ensure!(
                value.kind() == ValueKind::Pointer && !handle.is_null(),
                TYPE,
                "expected a pointer to a tensor map, got {}",
                value.type_name()
            );
            KernelArgument::TensorMap(Address { handle, offset: 0 })
        }
        _ if dtype.code() != DataType::CODE_HANDLE => {
            fail!(UNSUPPORTED, "a kernel cannot take a {dtype} scalar")
        }
        _ if value.kind() == ValueKind::Tensor => {
            let tensor: TensorRef<'_> = value.get()?;
            ensure!(
                tensor.device() == device,
                VALUE,
                "expected a tensor on {device}, got one on {}",
                tensor.device()
            );
            lens.extend(device.uses_descriptors().then(|| tensor.byte_len()));
            KernelArgument::Buffer(tensor.address())
        }
        // SAFETY: whoever made the pointer value vouched that it is a tensor's `data`.
        _ => unsafe {
            let data = value.get()?;
            if device.uses_descriptors() {
                lens.push(Descriptor::len_at(data));
            }
            KernelArgument::Buffer(Address::of(device, data))
        },
    })
}
