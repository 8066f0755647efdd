use std::ffi::{CString, c_void};
use std::ptr::{self, null_mut};

use super::error::log_failed_release;
use super::{Vendor, count, sys};
use crate::base::{Result, ensure, error};
use crate::device::{Address, KernelApi, KernelArgument, KernelSignature, Program, ProgramApi};

/// A driver's context, stream, event, module or function.
#[derive(Clone, Copy)]
pub(in crate::backend) struct Handle(pub *mut c_void);

// SAFETY: both drivers allow any thread to use their objects.
unsafe impl Send for Handle {}
// SAFETY: both drivers lock internally, so threads may use one object at the same time.
unsafe impl Sync for Handle {}

pub(super) struct LoadedProgram<V: Vendor> {
    device: &'static V,
    module: Handle,
    /// HIP reads the image again after it has been loaded.
    image: Vec<u64>,
    /// The image's size, if the run-time compiler made it.
    compiled_len: Option<usize>,
}

impl<V: Vendor> LoadedProgram<V> {
    /// # Safety
    /// The program and the binary are trusted.
    pub(super) unsafe fn new(
        device: &'static V,
        program: &Program,
        binary: Option<&[u8]>,
    ) -> Result<Self> {
        let format = program.format.as_str();
        let is_source = V::SOURCE_FORMATS.contains(&format);
        ensure!(
            is_source || V::BINARY_FORMATS.contains(&format),
            UNSUPPORTED,
            "expected one of the program formats {}, got `{format}`",
            [V::SOURCE_FORMATS, V::BINARY_FORMATS].concat().join(", ")
        );
        let compiled =
            (is_source && binary.is_none()).then(|| device.compile(program)).transpose()?;
        let code = binary.or(compiled.as_deref()).unwrap_or(&program.code);
        // Whole words align an ELF file, and the spare one ends PTX with a NUL.
        let mut image = vec![0u64; code.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut image)[..code.len()].copy_from_slice(code);
        // SAFETY: the code is trusted, or compiled from trusted source. `image` is aligned, ends in
        // NUL, and is kept in `Self` for as long as the module.
        let module =
            device.beside_captures(|_| unsafe { device.load_module(image.as_ptr().cast()) })?;
        Ok(Self { device, module, image, compiled_len: is_source.then_some(code.len()) })
    }
}

impl<V: Vendor> Drop for LoadedProgram<V> {
    fn drop(&mut self) {
        // SAFETY: a program outlives its kernels and their launches.
        log_failed_release(
            self.device.beside_captures(|calls| unsafe { calls.unload_module(self.module.0) }),
        );
    }
}

impl<V: Vendor> ProgramApi for LoadedProgram<V> {
    fn kernel(&self, signature: &KernelSignature) -> Result<Box<dyn KernelApi>> {
        let name = CString::new(signature.name.as_str())
            .map_err(|_| error!(VALUE, "expected a name with no NUL, got {:?}", signature.name))?;
        let (mut function, mut threads) = (null_mut(), 0);
        // SAFETY: the module is live, and both results are written to locals.
        self.device.beside_captures(|calls| unsafe {
            calls.function(&mut function, self.module.0, name.as_ptr())?;
            calls.function_attribute(&mut threads, sys::FUNCTION_MAX_THREADS, function)
        })?;
        let lower_limits = 1..self.device.info().max_threads_per_block;
        Ok(Box::new(Kernel::<V> {
            function: Handle(function),
            state: Default::default(),
            max_threads: Some(count(threads)).filter(|threads| lower_limits.contains(threads)),
        }))
    }

    fn binary(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.compiled_len.map(|len| bytemuck::cast_slice(&self.image)[..len].to_vec()))
    }
}

pub(super) struct Kernel<V: Vendor> {
    pub(super) function: Handle,
    pub(super) state: V::KernelState,
    max_threads: Option<usize>,
}

impl<V: Vendor> KernelApi for Kernel<V> {
    fn max_threads_per_block(&self) -> Option<usize> {
        self.max_threads
    }
}

/// Lends `launch` a list with the address of each argument's value.
#[inline(always)]
pub(in crate::backend) fn with_addresses<T>(
    arguments: &[KernelArgument],
    launch: impl FnOnce(*mut *mut c_void) -> T,
) -> T {
    // Out of line, so that a buffer costs a branch and not a jump through a table.
    #[inline(never)]
    fn other(argument: &KernelArgument) -> *const c_void {
        match argument {
            KernelArgument::Bits32(bits) => ptr::from_ref(bits).cast(),
            KernelArgument::Bits64(bits) => ptr::from_ref(bits).cast(),
            KernelArgument::Buffer(address) | KernelArgument::TensorMap(address) => address.handle,
        }
    }
    let address = |argument: &KernelArgument| match argument {
        // The runtime folds offsets into the handles of devices that have addresses.
        KernelArgument::Buffer(Address { handle, .. }) => ptr::from_ref(handle).cast(),
        _ => other(argument),
    };
    let mut few = [ptr::null(); 16];
    if arguments.len() > few.len() {
        return launch(Vec::from_iter(arguments.iter().map(address)).as_mut_ptr().cast());
    }
    few.iter_mut().zip(arguments).for_each(|(place, argument)| *place = address(argument));
    launch(few.as_mut_ptr().cast())
}
