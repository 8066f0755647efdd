//! Loading a model, and running it in one call.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};

use packrt::dlpack_rs::ffi::{self, DLManagedTensorVersioned, DLTensor};
use packrt::{Device, Model, ModelFunction, Module, Result, Stream, Tensor, Weights};
use smallvec::SmallVec;

use crate::signature::{Kept, PackrtSignature};
use crate::status::{PackrtStatus, bad_input, items, need, report, text, within};

/// A model that is ready to run. Threads may share one.
#[derive(Debug)]
pub struct PackrtModel {
    model: Model,
    functions: Vec<ModelFunction>,
    signatures: Vec<PackrtSignature>,
    _kept: Kept,
}

/// How to load a model. A field that is zero, or NULL in place of them all, gives the default.
#[derive(Debug, Default)]
#[repr(C)]
pub struct PackrtOptions {
    /// Such as "cpu" or "cuda:1". By default, the kind that it was compiled for.
    pub device: *const c_char,
    /// The path of weights that are not in the library.
    pub weights: *const c_char,
    /// How many threads it has to itself, the caller included.
    pub threads: usize,
    /// The most bytes that its running calls may hold together.
    pub memory_limit: usize,
    /// Leave these zero.
    pub reserved: [usize; 8],
}

/// An input, which is only read, and only during the call.
#[derive(Debug)]
#[repr(C)]
pub struct PackrtInput {
    /// Its name in the signature.
    pub name: *const c_char,
    /// It is not copied if it is contiguous, aligned to 64 bytes and on the model's device.
    pub tensor: *const DLTensor,
}

/// An output that the caller wants.
#[derive(Debug)]
#[repr(C)]
pub struct PackrtOutput {
    /// Its name in the signature.
    pub name: *const c_char,
    /// Your own tensor for it to be written to, or NULL.
    pub into: *const DLTensor,
    /// Without `into`, a call that works puts a new tensor here. Free it with its `deleter`.
    pub result: *mut DLManagedTensorVersioned,
}

impl PackrtOptions {
    /// # Safety
    /// `device` is null or a C string.
    pub(crate) unsafe fn device_for(&self, module: &Module) -> Result<Device> {
        // SAFETY: the caller vouches for it.
        unsafe { text(self.device) }?.map_or(Ok(module.usual_device()), str::parse)
    }
}

/// # Safety
/// The options' texts are null or C strings.
unsafe fn prepare(module: &Module, options: Option<&PackrtOptions>) -> Result<Box<PackrtModel>> {
    let usual = PackrtOptions::default();
    let options = options.unwrap_or(&usual);
    // SAFETY: the caller vouches for both.
    let (device, weights) = unsafe { (options.device_for(module)?, text(options.weights)?) };
    let mut model = Model::new(module, device)?;
    if let Some(path) = weights {
        model = model.with_weights(&Weights::load(path)?)?;
    }
    if options.threads > 0 {
        model = model.with_threads(options.threads)?;
    }
    if options.memory_limit > 0 {
        model = model.with_memory_limit(options.memory_limit);
    }
    let functions = model.function_names().into_iter().map(|name| model.function(&name));
    let (functions, mut kept) = (functions.collect::<Result<Vec<_>>>()?, Kept::default());
    let signatures = functions.iter().map(|function| kept.signature(function)).collect();
    Ok(Box::new(PackrtModel { model, functions, signatures, _kept: kept }))
}

/// Loads the library at `path`, which is UTF-8.
///
/// # Safety
/// A library is native code, so load only one that you trust.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packrt_load(
    path: *const c_char,
    options: Option<&PackrtOptions>,
    model: *mut *mut PackrtModel,
) -> PackrtStatus {
    // SAFETY: the caller vouches for the library and for the pointers.
    report("packrt_load", || unsafe {
        let place = need(NonNull::new(model), "a place for the model")?;
        place.write(ptr::null_mut());
        let module = Module::load(need(text(path)?, "a path")?)?;
        prepare(&module, options).map(|model| place.write(Box::into_raw(model)))
    })
}

/// Like `packrt_load`, from the content of a library's file, which need not outlast the call.
///
/// # Safety
/// As for `packrt_load`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packrt_load_bytes(
    bytes: *const c_void,
    size: usize,
    options: Option<&PackrtOptions>,
    model: *mut *mut PackrtModel,
) -> PackrtStatus {
    // SAFETY: the caller vouches for the library and for the pointers.
    report("packrt_load_bytes", || unsafe {
        let place = need(NonNull::new(model), "a place for the model")?;
        place.write(ptr::null_mut());
        let module = Module::from_bytes(items(bytes.cast(), size, "a library's bytes")?)?;
        prepare(&module, options).map(|model| place.write(Box::into_raw(model)))
    })
}

/// Frees a model that no call is using, or does nothing for NULL. Its results stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn packrt_free(model: Option<Box<PackrtModel>>) {
    drop(model);
}

/// The model's functions in the order of their names, or NULL past the last. It lasts as the model does.
#[unsafe(no_mangle)]
pub extern "C" fn packrt_signature(
    model: Option<&PackrtModel>,
    index: usize,
) -> *const PackrtSignature {
    model.and_then(|model| model.signatures.get(index)).map_or(ptr::null(), ptr::from_ref)
}

/// Calls a function, such as "main", and returns when its outputs are ready. A `timeout` of 0 is none.
///
/// # Safety
/// Each tensor follows DLPack, and any work on a GPU that writes it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn packrt_run(
    model: Option<&PackrtModel>,
    function: *const c_char,
    inputs: *const PackrtInput,
    input_count: usize,
    outputs: *mut PackrtOutput,
    output_count: usize,
    timeout_seconds: f64,
) -> PackrtStatus {
    // SAFETY: the caller vouches for the pointers. Its tensors are dropped before this returns.
    report("packrt_run", || unsafe {
        items(outputs, output_count, "outputs")?;
        (0..output_count).for_each(|at| (*outputs.add(at)).result = ptr::null_mut());
        let (model, name) = (need(model, "a model")?, need(text(function)?, "a function's name")?);
        let Some(function) = model.functions.iter().find(|function| function.name() == name) else {
            return model.model.function(name).map(drop);
        };
        // The kinds of model that record their inputs' axes neither write to an input nor return one.
        let may_write = function.signature().inputs.iter().any(|port| port.axes.is_none());
        let mut given = SmallVec::<[_; 4]>::new();
        for input in items(inputs, input_count, "inputs")? {
            given.push((
                need(text(input.name)?, "an input's name")?,
                borrow(input.tensor, may_write)?,
            ));
        }
        let mut wanted = SmallVec::<[_; 4]>::new();
        for output in items(outputs, output_count, "outputs")? {
            let into = (!output.into.is_null()).then(|| borrow(output.into, false)).transpose()?;
            wanted.push((need(text(output.name)?, "an output's name")?, into));
        }
        let made = within(timeout_seconds, || run(function, &given, &wanted));
        let device = model.model.device();
        // Even after a failure, since the device may still be reading the inputs.
        let waited = if device.is_host() { Ok(()) } else { Stream::current(device)?.synchronize() };
        for (at, tensor) in made.and_then(|made| waited.map(|()| made))? {
            (*outputs.add(at)).result = tensor.to_managed()?.as_ptr();
        }
        Ok(())
    })
}

/// Gives the outputs that have no tensor of the caller's, each with its position in `wanted`.
#[inline]
fn run(
    function: &ModelFunction,
    inputs: &[(&str, Tensor)],
    wanted: &[(&str, Option<Tensor>)],
) -> Result<SmallVec<[(usize, Tensor); 4]>> {
    let places = wanted.iter().filter_map(|(name, into)| Some((*name, into.as_ref()?)));
    let outputs = match places.clone().next() {
        None => function.run(inputs),
        Some(_) => function.run_into(inputs, &places.collect::<SmallVec<[_; 4]>>()),
    }?;
    let mut made = SmallVec::new();
    for (at, (name, _)) in wanted.iter().enumerate().filter(|(_, (_, into))| into.is_none()) {
        let Some(tensor) = outputs.get(*name) else {
            let names = function.signature().output_names(outputs.len())?;
            return Err(bad_input(format!("expected one of the outputs {names:?}, got {name:?}")));
        };
        // Such a result may be a view of an input, which is only lent.
        let is_lent = tensor.is_read_only();
        made.push((at, if is_lent { tensor.copy_to(tensor.device())? } else { tensor.clone() }));
    }
    Ok(made)
}

/// # Safety
/// The tensor is null or follows DLPack, and outlasts the result's use.
#[inline]
unsafe fn borrow(tensor: *const DLTensor, is_read_only: bool) -> Result<Tensor> {
    unsafe extern "C" fn free(managed: *mut DLManagedTensorVersioned) {
        // SAFETY: it is the box below.
        drop(unsafe { Box::from_raw(managed) });
    }
    // SAFETY: the caller vouches for the tensor. After a failure, the box is still ours.
    unsafe {
        let managed = NonNull::from(Box::leak(Box::new(DLManagedTensorVersioned {
            version: ffi::DLPackVersion { major: 1, minor: 0 },
            manager_ctx: ptr::null_mut(),
            deleter: Some(free),
            flags: if is_read_only { ffi::DLPACK_FLAG_BITMASK_READ_ONLY } else { 0 },
            dl_tensor: *need(tensor.as_ref(), "a tensor")?,
        })));
        let refusal = |error: packrt::Error| {
            free(managed.as_ptr());
            bad_input(error.message().into())
        };
        Tensor::from_managed(managed).map_err(refusal)?.for_kernels()
    }
}
