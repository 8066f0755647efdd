//! One run of NVRTC or hiprtc.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;

use super::error::log_failed_release;
use super::{Failure, narrow, sys, text_in};
use crate::base::{Error, Result, error};
use crate::device::Program;

/// The program's options or else `defaults`, with `architecture` unless they choose their own.
pub(in crate::backend) fn options_for(
    program: &Program,
    defaults: &[&str],
    architecture: &str,
) -> Vec<String> {
    let defaults = || defaults.iter().map(|option| (*option).to_owned()).collect();
    let mut options: Vec<String> = program.options.clone().unwrap_or_else(defaults);
    let spellings = ["--gpu-architecture", "--offload-arch", "-arch"];
    if !options.iter().any(|option| spellings.iter().any(|start| option.starts_with(start))) {
        options.push(format!("--gpu-architecture={architecture}"));
    }
    options
}

/// A program that has compiled.
pub(in crate::backend) struct Compilation<'a> {
    calls: &'a sys::Compiler,
    handle: *mut c_void,
}

impl<'a> Compilation<'a> {
    /// `headers` pairs names with contents. A failure carries the compiler's log.
    pub fn new(
        calls: &'a sys::Compiler,
        source: &[u8],
        headers: &[(&CStr, &CStr)],
        options: &[String],
    ) -> Result<Self> {
        let terminated = |text: &[u8], what| {
            CString::new(text).map_err(|nul| {
                error!(VALUE, "expected text in {what}, got a NUL at byte {}", nul.nul_position())
            })
        };
        let source = terminated(source, "the source")?;
        let options = options.iter().map(|option| terminated(option.as_bytes(), "an option"));
        let options = options.collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (names, contents): (Vec<_>, Vec<_>) =
            headers.iter().map(|(name, content)| (name.as_ptr(), content.as_ptr())).unzip();

        let (mut handle, name, count) = (null_mut(), c"kernels.cu".as_ptr(), narrow(names.len())?);
        // SAFETY: the strings end in NUL, and both lists have `count` entries.
        unsafe {
            calls.create(
                &mut handle,
                source.as_ptr(),
                name,
                count,
                contents.as_ptr(),
                names.as_ptr(),
            )
        }?;
        let compilation = Self { calls, handle };
        // SAFETY: the program is live, and the strings end in NUL.
        match unsafe { calls.compile(handle, narrow(options.len())?, options.as_ptr()) } {
            Ok(()) => Ok(compilation),
            Err(failure) => {
                let failure = Error::from(failure);
                Err(error!(RUNTIME, "{}:\n{}", failure.message(), compilation.log()))
            }
        }
    }

    fn log(&self) -> String {
        // SAFETY: `log` writes the bytes that `log_size` reports, and at most a NUL more.
        let log = unsafe {
            self.read(
                |handle, len| self.calls.log_size(handle, len),
                |handle, to| self.calls.log(handle, to),
            )
        };
        text_in(&log.unwrap_or_default())
    }

    /// Machine code. NVRTC gives none for a virtual architecture.
    pub fn code(&self) -> Result<Vec<u8>> {
        // SAFETY: `code` writes as many bytes as `code_size` reports for the same program.
        unsafe {
            self.read(
                |handle, len| self.calls.code_size(handle, len),
                |handle, to| self.calls.code(handle, to),
            )
        }
    }

    /// One of the compiler's outputs.
    ///
    /// # Safety
    /// `fill` writes no more than the bytes that `measure` reports, and a NUL.
    pub unsafe fn read(
        &self,
        measure: impl FnOnce(*mut c_void, *mut usize) -> Result<(), Failure>,
        fill: impl FnOnce(*mut c_void, *mut c_char) -> Result<(), Failure>,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        measure(self.handle, &mut len)?;
        let mut bytes = vec![0u8; len + 1];
        if len > 0 {
            fill(self.handle, bytes.as_mut_ptr().cast())?;
        }
        bytes.truncate(len);
        Ok(bytes)
    }
}

impl Drop for Compilation<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and this is its last use.
        log_failed_release(unsafe { self.calls.destroy(&mut self.handle) }.map_err(Error::from));
    }
}
