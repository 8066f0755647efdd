//! Turns a packed call into a checked launch.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::kernels::{Code, LoadedKernel};
use crate::base::{Context, DataType, Device, DeviceKind, Result, ensure, error, fail, locked};
use crate::device::stream::Stream;
use crate::device::{Address, DeviceInfo, KernelArgument, KernelSignature, Launch};
use crate::function::adapt::{self, Copies, Recipient};
use crate::function::{CallArgs, Callable};
use crate::object::{Value, ValueKind, ValueRef};
use crate::tensor::TensorRef;

thread_local!(static SELECTED: Cell<Device> = const { Cell::new(Device::CPU) });

/// Sets the device for this thread's launches whose buffers are bare pointers.
pub(crate) fn select_device(device: Device) -> Result<()> {
    device.info()?;
    SELECTED.set(device);
    Ok(())
}

/// What a launch tag's integer sets.
#[derive(Clone, Copy)]
enum Tag {
    Grid(usize),
    Block(usize),
    Cluster(usize),
    PreferredCluster(usize),
    SharedMemory,
}

pub(super) struct Launcher {
    code: Arc<Code>,
    place: (usize, usize),
    tags: Vec<Tag>,
    cooperative: bool,
    programmatic_dependency: bool,
    loaded: Mutex<Vec<Arc<LoadedKernel>>>,
}

impl Launcher {
    pub(super) fn new(code: Arc<Code>, place: (usize, usize)) -> Result<Self> {
        let (mut tags, mut cooperative, mut programmatic_dependency) = (Vec::new(), false, false);
        for tag in &code.programs[place.0].kernels[place.1].launch_tags {
            let (family, detail) = tag.split_once('.').unwrap_or((tag, ""));
            match (family, detail, ["x", "y", "z"].iter().position(|axis| *axis == detail)) {
                ("blockIdx", _, Some(axis)) => tags.push(Tag::Grid(axis)),
                ("threadIdx", _, Some(axis)) => tags.push(Tag::Block(axis)),
                ("clusterCtaIdx", _, Some(axis)) => tags.push(Tag::Cluster(axis)),
                ("preferredClusterCtaIdx", _, Some(axis)) => tags.push(Tag::PreferredCluster(axis)),
                ("tir" | "tirx", "use_dyn_shared_memory", _) => tags.push(Tag::SharedMemory),
                ("tir" | "tirx", "use_cooperative_launch", _) => cooperative = true,
                // The spelling is TVM's.
                ("tir" | "tirx", "use_programtic_dependent_launch", _) => {
                    programmatic_dependency = true
                }
                _ => fail!(UNSUPPORTED, "the launch tag `{tag}` is not supported"),
            }
        }
        let portable = !cooperative
            && !tags.iter().any(|tag| matches!(tag, Tag::Cluster(_) | Tag::PreferredCluster(_)));
        let target = code.target;
        ensure!(
            portable || [DeviceKind::CUDA, DeviceKind::ROCM].contains(&target),
            UNSUPPORTED,
            "{target} has no cooperative or cluster launch"
        );
        Ok(Self {
            code,
            place,
            tags,
            cooperative,
            programmatic_dependency,
            loaded: Mutex::default(),
        })
    }

    fn signature(&self) -> &KernelSignature {
        &self.code.programs[self.place.0].kernels[self.place.1]
    }

    fn kernel_on(&self, device: Device) -> Result<Arc<LoadedKernel>> {
        let mut loaded = locked(&self.loaded);
        if let Some(kernel) = loaded.iter().find(|kernel| kernel.device_state.device == device) {
            return Ok(kernel.clone());
        }
        let kernel = Arc::new(self.code.load(device, self.place)?);
        loaded.push(kernel.clone());
        Ok(kernel)
    }

    fn launch(&self, values: &[ValueRef<'_>]) -> Result<()> {
        let signature = self.signature();
        let (args, parameters) =
            (CallArgs { name: &signature.name, values }, &signature.parameters);
        args.expect_len(parameters.len() + self.tags.len())?;
        let device = device_for(self.code.target, values);
        let packed = parameters.iter().zip(values).enumerate().map(|(position, (dtype, value))| {
            pack(*dtype, value, device).map_err(|cause| args.at_fault(position, cause))
        });
        let arguments = packed.collect::<Result<SmallVec<[_; 24]>>>()?;
        let mut launch = Launch {
            arguments: &arguments,
            grid: [1; 3],
            block: [1; 3],
            shared_memory: 0,
            cluster: None,
            preferred_cluster: None,
            cooperative: self.cooperative,
            programmatic_dependency: self.programmatic_dependency,
        };
        for (position, tag) in (parameters.len()..).zip(&self.tags) {
            let size: usize = args.get(position)?;
            // As in TVM, an extent of zero counts as one; such kernels guard their accesses.
            match *tag {
                Tag::Grid(axis) => launch.grid[axis] = size.max(1),
                Tag::Block(axis) => launch.block[axis] = size.max(1),
                Tag::Cluster(axis) => launch.cluster.get_or_insert([1; 3])[axis] = size.max(1),
                Tag::PreferredCluster(axis) => {
                    launch.preferred_cluster.get_or_insert([1; 3])[axis] = size.max(1)
                }
                Tag::SharedMemory => launch.shared_memory = size,
            }
        }
        let _span = tracing::trace_span!("launch", kernel = signature.name, %device).entered();
        let enqueue = || {
            check_limits(&launch, device, device.info()?, None)?;
            let kernel = self.kernel_on(device)?;
            if let Some(limit) = kernel.api().max_threads_per_block() {
                check_limits(&launch, device, kernel.device_state.api.info(), Some(limit))?;
            }
            // SAFETY: the arguments were packed to match the signature, and the module's maker
            // vouched for the kernel's code.
            Stream::current_on(kernel.device_state)?
                .enqueue("launching", |api| unsafe { api.launch(kernel.api(), &launch) })
        };
        enqueue().context(|| format!("the kernel `{}`", signature.name))
    }
}

impl Callable for Launcher {
    fn call(&self, args: &[ValueRef<'_>]) -> Result<Value> {
        adapt::call(args, Recipient::CompactKernel(Copies::Allowed), |args| {
            self.launch(args).map(|()| Value::NONE)
        })
    }
}

/// The device of the first tensor, or else the one that host code has selected.
fn device_for(kind: DeviceKind, args: &[ValueRef<'_>]) -> Device {
    let mut tensors = args.iter().filter(|arg| arg.kind() == ValueKind::Tensor);
    let named = tensors
        .next()
        .and_then(|arg| arg.get().ok().map(TensorRef::device))
        .unwrap_or(SELECTED.get());
    if named.kind() == kind { named } else { Device::new(kind, 0) }
}

fn pack(dtype: DataType, value: &ValueRef<'_>, device: Device) -> Result<KernelArgument> {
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
            KernelArgument::Buffer(tensor.address())
        }
        // SAFETY: whoever made the pointer value vouched that it is a tensor's `data`.
        _ => KernelArgument::Buffer(unsafe { Address::of(device, value.get()?) }),
    })
}

fn check_limits(
    launch: &Launch<'_>,
    device: Device,
    info: &DeviceInfo,
    kernel_limit: Option<usize>,
) -> Result<()> {
    let Launch { grid, block, shared_memory, .. } = *launch;
    let threads = block.iter().fold(1usize, |threads, extent| threads.saturating_mul(*extent));
    let (limit, whose) =
        kernel_limit.map_or((info.max_threads_per_block, ""), |limit| (limit, " for this kernel"));
    ensure!(
        threads <= limit,
        VALUE,
        "it asks for {threads} threads in a block, but {device} allows {limit}{whose}"
    );
    let within =
        |request: [usize; 3], limit: [usize; 3]| (0..3).all(|axis| request[axis] <= limit[axis]);
    let (max_block, max_grid, max_shared) = (info.max_block, info.max_grid, info.max_shared_memory);
    ensure!(
        within(block, max_block),
        VALUE,
        "it asks for a block of {block:?}, but {device} allows {max_block:?}"
    );
    let countable = (0..3).all(|axis| grid[axis].checked_mul(block[axis]).is_some());
    ensure!(
        countable && within(grid, max_grid),
        VALUE,
        "it asks for a grid of {grid:?}, but {device} allows {max_grid:?}"
    );
    ensure!(
        shared_memory <= max_shared,
        VALUE,
        "it asks for {shared_memory} bytes of shared memory, but {device} allows {max_shared}"
    );
    Ok(())
}
