//! The module that holds a Relay program, and imports the library of its kernels.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::executor::RelayModel;
use super::format::{Content, Program};
use super::session;
use crate::base::{Context, Device, Reader, Result, error, fail, locked};
use crate::function::{CallArgs, Function};
use crate::module::{Executor, Module, ModuleKind};
use crate::object::Value;
use crate::tensor::Tensor;
use crate::weights::Weights;

pub(crate) struct Executable {
    pub(super) program: Arc<Program>,
    /// The late-bound constants that a classic client has loaded.
    loaded: Mutex<Weights>,
}

pub(crate) fn read(_: &str, reader: &mut Reader<'_>) -> Result<Module> {
    reader.framed(Executable::read)
}

impl Module {
    /// The Relay VM model whose kernels are in this library, and whose bytecode was saved apart from
    /// it, usually as `code.ro`.
    ///
    /// Constants that were moved to a file of their own are the [`Model`](crate::Model)'s weights.
    ///
    /// # Errors
    /// If the bytecode is damaged, or is not of TVM 0.8 to 0.20.
    pub fn with_bytecode(&self, bytecode: impl AsRef<[u8]>) -> Result<Self> {
        let executable = Reader::decode(bytecode.as_ref(), Executable::read)
            .context(|| "reading the bytecode")?;
        executable.import(self).map(|()| executable)
    }
}

type Method = fn(&Module, &Executable, CallArgs<'_>) -> Result<Value>;

const METHODS: [(&str, Method); 6] = [
    ("vm_load_executable", |module, _, _| Ok(session::create(module.clone()).into())),
    ("get_lib", |module, _, _| Value::new(module.imports().into_iter().next())),
    ("get_function_arity", |_, this, args| Value::new(this.parameters(args.get(0)?)?.len())),
    ("get_function_param_name", |_, this, args| {
        let names: Vec<_> = this.parameters(args.get(0)?)?.iter().map(|(name, _)| name).collect();
        Value::new(names)?.view().item(args.get(1)?).cloned()
    }),
    ("load_late_bound_consts", |_, this, args| this.load(|| Weights::load(args.get::<&str>(0)?))),
    ("load_late_bound_consts_from_map", |_, this, args| {
        this.load(|| Ok(args.get::<BTreeMap<String, Tensor>>(0)?.into_iter().collect()))
    }),
];

/// Classic clients look these up at once, though only the compiler's users call them.
const FOR_THE_COMPILER: [&str; 8] = [
    "save",
    "get_bytecode",
    "get_constants",
    "get_primitives",
    "get_stats",
    "get_virtual_devices",
    "get_late_bound_consts",
    "move_late_bound_consts",
];

impl Executable {
    fn read(reader: &mut Reader<'_>) -> Result<Module> {
        let executable =
            Self { program: Arc::new(Program::read(reader)?), loaded: Mutex::default() };
        Ok(Module::new(executable))
    }

    pub(crate) fn of(module: &Module) -> Result<&Self> {
        module.downcast().ok_or_else(|| {
            error!(TYPE, "expected a Relay executable, got a {} module", module.kind())
        })
    }

    fn parameters(&self, function: &str) -> Result<&[(String, usize)]> {
        Ok(&self.program.functions[self.program.position(function)?].parameters)
    }

    /// As in TVM, a program that has no late-bound constant reads nothing.
    fn load(&self, weights: impl FnOnce() -> Result<Weights>) -> Result<Value> {
        if self
            .program
            .constants
            .iter()
            .any(|constant| matches!(constant.content, Content::LateBound(_)))
        {
            let weights = weights()?;
            *locked(&self.loaded) = weights;
        }
        Ok(Value::NONE)
    }

    pub(super) fn link(&self, this: &Module, devices: &[Device]) -> Result<RelayModel> {
        let loaded = locked(&self.loaded).clone();
        RelayModel::link(&self.program, this, devices)?.bind(&loaded)
    }
}

impl ModuleKind for Executable {
    fn kind(&self) -> &str {
        "VMExecutable"
    }

    fn function(&self, this: &Module, name: &str) -> Result<Option<Function>> {
        if let Some(name) = FOR_THE_COMPILER.into_iter().find(|known| *known == name) {
            return Ok(Some(Function::packed(move |_| {
                fail!(UNSUPPORTED, "{name}: only TVM's compiler saves or prints an executable")
            })));
        }
        Ok(METHODS.into_iter().find(|(known, _)| *known == name).map(|(name, method)| {
            let this = this.clone();
            Function::packed(move |values| {
                method(&this, Self::of(&this)?, CallArgs { name, values })
            })
        }))
    }

    fn function_names(&self) -> Vec<String> {
        self.program.function_names()
    }

    fn callees(&self) -> Vec<String> {
        self.program.kernels.clone()
    }

    fn executor(&self, this: &Module, device: Device) -> Result<Option<Box<dyn Executor>>> {
        Ok(Some(Box::new(self.link(this, &[device])?)))
    }
}
