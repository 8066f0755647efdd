//! Finds a vendor's library at run time, and binds tables of its functions.

use std::ffi::c_int;
use std::path::PathBuf;

use super::error::Failure;
use crate::backend::{driver_file, installations};
use crate::base::{Result, error};

/// One of the four C interfaces: the CUDA driver, NVRTC, HIP or hiprtc.
pub(in crate::backend) struct Interface {
    /// What messages call it.
    pub title: &'static str,
    /// An environment variable that names the one file to use.
    pub variable: &'static str,
    /// What its symbols start with.
    pub prefix: &'static str,
    /// The status that means a lack of device memory.
    pub out_of_memory: Option<c_int>,
    /// The name of a status that a call has just returned.
    pub status_name: fn(&Library, c_int) -> Option<String>,
}

/// A loaded library. It is never unloaded, as drivers leave threads and exit handlers behind.
pub(in crate::backend) struct Library {
    handle: libloading::Library,
    path: PathBuf,
    pub(super) interface: &'static Interface,
}

impl Library {
    /// Opens the first of `candidates` that loads, unless the user has named a file.
    pub fn open(interface: &'static Interface, candidates: Vec<PathBuf>) -> Result<&'static Self> {
        let (handle, path) = driver_file::open(interface.title, interface.variable, candidates)?;
        Ok(Box::leak(Box::new(Self { handle, path, interface })))
    }

    /// The file, where the system says which one it found.
    pub fn location(&self) -> PathBuf {
        let found = self.path.to_str().and_then(installations::loaded);
        found.unwrap_or_else(|| self.path.clone())
    }

    /// The first of `names` that belongs to this library's interface and that it exports.
    ///
    /// # Safety
    /// `F` is the type of a pointer to each such function.
    pub unsafe fn find<F: Copy>(&self, names: &[&'static str]) -> Result<(&'static str, F)> {
        let mut own = names.iter().copied().filter(|name| name.starts_with(self.interface.prefix));
        // SAFETY: `F` is the type of each of `names`. `open` leaked the library, so it stays.
        let lookup = |name| Some((name, *unsafe { self.handle.get::<F>(name) }.ok()?));
        own.clone().find_map(lookup).ok_or_else(|| {
            let (path, name) = (self.path.display(), own.next_back().unwrap_or_default());
            error!(
                UNSUPPORTED,
                "{path} is too old or is not {}: it lacks {name}", self.interface.title
            )
        })
    }

    #[inline]
    pub fn check(&'static self, call: &'static str, status: c_int) -> Result<(), Failure> {
        if status == 0 { Ok(()) } else { Err(Failure { library: self, call, status }) }
    }
}

/// Declares tables of functions that return a status. Each function lists its possible symbols.
///
/// A table binds all of its functions or none, so those that older libraries lack go in tables of
/// their own. The methods are unsafe, and the vendor's documentation is their contract.
macro_rules! functions {
    ($($(#[$doc:meta])* $table:ident {
        $($method:ident($($parameter:ident: $type:ty),*) = $($symbol:ident)|+;)+
    })+) => {$(
        $(#[$doc])*
        pub struct $table {
            library: &'static $crate::backend::cuda_family::Library,
            $($method: (&'static str, unsafe extern "C" fn($($type),*) -> std::ffi::c_int),)+
        }

        #[allow(clippy::too_many_arguments, reason = "the signatures are the vendors'")]
        impl $table {
            pub(in $crate::backend) fn bind(
                library: &'static $crate::backend::cuda_family::Library,
            ) -> $crate::Result<Self> {
                // SAFETY: the declarations follow the vendors' headers.
                unsafe { Ok(Self { library, $($method: library.find(&[$(stringify!($symbol)),+])?),+ }) }
            }

            $(#[inline]
            /// # Safety
            /// The arguments and the thread's current device are as the vendor documents for the
            /// call.
            pub(in $crate::backend) unsafe fn $method(
                &self,
                $($parameter: $type),*
            ) -> Result<(), $crate::backend::cuda_family::Failure> {
                let (symbol, function) = self.$method;
                // SAFETY: `bind` found `function` with this signature in a library that stays
                // loaded, and the arguments are on the vendor's terms.
                self.library.check(symbol, unsafe { function($($parameter),*) })
            })+
        }
    )+};
}

pub(in crate::backend) use functions;
