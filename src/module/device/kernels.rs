//! A device module, and the compiling of its programs for each device that runs them.

use std::sync::{Arc, Mutex};

use super::formats;
use super::launch::Launcher;
use super::limits::Limits;
use crate::base::{Context, Device, DeviceKind, FastMap, Once, Result, locked};
use crate::device::cache::{self, Id, Key, includes};
use crate::device::{DeviceState, KernelApi, Program, ProgramApi};
use crate::function::Function;
use crate::module::{Module, ModuleKind};

pub(crate) struct DeviceModule {
    kind: &'static str,
    code: Arc<Code>,
    /// Each kernel's program, and its place in that.
    kernels: FastMap<String, (usize, usize)>,
}

/// Programs, and what has been made of them so far. A program is compiled at its first launch.
pub(super) struct Code {
    pub(super) target: DeviceKind,
    pub(super) programs: Vec<Program>,
    /// What is compiled in place of `programs`, if their arithmetic must be exact.
    exact: Once<Vec<Program>>,
    loaded: Mutex<FastMap<Device, Loaded>>,
}

/// A module's state on one device.
#[derive(Default)]
struct Loaded {
    /// Kept because it is a digest of all the code, unless that includes files, which may change.
    id: Option<Id>,
    programs: FastMap<usize, Arc<dyn ProgramApi>>,
}

/// A kernel on one device. Dropping it waits for no launch, but outlasts them all.
pub(super) struct LoadedKernel {
    pub(super) device_state: &'static DeviceState,
    pub(super) limits: Limits,
    parts: Option<(Box<dyn KernelApi>, Arc<dyn ProgramApi>)>,
}

impl LoadedKernel {
    #[inline]
    pub(super) fn api(&self) -> &dyn KernelApi {
        &*self.parts.as_ref().expect("present until dropped").0
    }
}

impl Drop for LoadedKernel {
    fn drop(&mut self) {
        self.device_state.retire(self.parts.take());
    }
}

impl Code {
    fn sources(&self) -> &[Program] {
        self.exact.get().unwrap_or(&self.programs)
    }

    pub(super) fn is_from_our_compiler(&self) -> bool {
        self.exact.get().is_some()
    }

    fn id_on(&self, device: Device, kept: &mut Option<Id>) -> Result<Option<Id>> {
        if kept.is_some() {
            return Ok(*kept);
        }
        let Some(included) = includes::of(self.sources()) else { return Ok(None) };
        let id = Id::including(device, self.sources(), &included)?;
        *kept = included.is_empty().then_some(id);
        Ok(Some(id))
    }

    pub(super) fn load(
        &self,
        device: Device,
        (index, kernel): (usize, usize),
    ) -> Result<LoadedKernel> {
        let (device_state, source) = (DeviceState::of(device)?, &self.sources()[index]);
        let signature = &source.kernels[kernel];
        let mut loaded = locked(&self.loaded);
        let Loaded { id, programs } = loaded.entry(device).or_default();
        let program = match programs.get(&index) {
            Some(found) => found.clone(),
            None => {
                let _span =
                    tracing::info_span!("compile", kernel = signature.name, %device).entered();
                let key = || Ok(self.id_on(device, id)?.map(|id| Key::new(id, index)));
                // SAFETY: whoever loaded or made the module vouched for its code.
                let compiled = unsafe { cache::load(device_state, source, key) }
                    .context(|| format!("compiling for {device}"))?;
                programs.entry(index).or_insert(compiled.into()).clone()
            }
        };
        let kernel = program.kernel(signature)?;
        let limits = Limits::new(device_state.api.info(), kernel.max_threads_per_block());
        Ok(LoadedKernel { device_state, limits, parts: Some((kernel, program)) })
    }
}

impl DeviceModule {
    pub(super) fn create(format: &str, programs: Vec<Program>) -> Result<Module> {
        let (target, kind) = formats::target_of(format)?;
        Ok(Self::for_target(target, kind, programs))
    }

    pub(crate) fn target(&self) -> DeviceKind {
        self.code.target
    }

    /// Does without the fast math that TVM asks for. No kernel has been launched yet.
    pub(crate) fn keep_arithmetic_exact(&self) {
        let exact = |program: &Program| Program { is_exact: true, ..program.clone() };
        self.code.exact.get_or_init(|| self.code.programs.iter().map(exact).collect());
    }

    fn for_target(target: DeviceKind, kind: &'static str, programs: Vec<Program>) -> Module {
        let mut kernels = FastMap::default();
        for (index, program) in programs.iter().enumerate() {
            kernels.extend(
                program
                    .kernels
                    .iter()
                    .enumerate()
                    .map(|(place, kernel)| (kernel.name.clone(), (index, place))),
            );
        }
        Module::new(Self {
            kind,
            code: Arc::new(Code { target, programs, exact: Once::new(), loaded: Mutex::default() }),
            kernels,
        })
    }
}

impl Module {
    /// A module of your own device code, which is compiled when a kernel is first launched.
    ///
    /// A kernel takes a tensor for each buffer, then its scalars, then an integer for each launch
    /// tag that has a size. It runs on the current stream of its tensors' device, which must be of
    /// `kind`.
    ///
    /// # Safety
    /// The code is trusted, its signatures are right, and every launch stays within its buffers.
    pub unsafe fn from_program(kind: DeviceKind, program: Program) -> Self {
        let name = formats::target_of(&program.format).map_or("device", |(_, name)| name);
        DeviceModule::for_target(kind, name, vec![program])
    }
}

impl ModuleKind for DeviceModule {
    fn kind(&self) -> &str {
        self.kind
    }

    fn function(&self, _: &Module, name: &str) -> Result<Option<Function>> {
        let launcher = self
            .kernels
            .get(name)
            .map(|place| Launcher::new(self.code.clone(), *place))
            .transpose();
        Ok(launcher.context(|| format!("the kernel `{name}`"))?.map(Function::from_callable))
    }

    fn function_names(&self) -> Vec<String> {
        self.kernels.keys().cloned().collect()
    }

    fn source(&self) -> Option<String> {
        let is_text = |program: &Program| !program.code.contains(&0);
        let texts = self
            .code
            .programs
            .iter()
            .map(|program| str::from_utf8(&program.code).ok().filter(|_| is_text(program)));
        texts.collect()
    }
}
