//! `libpackrt_c`: TVM's C functions under their own names. The headers are in `include/`.

mod model;
mod signature;
mod status;
#[cfg(feature = "text")]
mod text;

packrt::export_c_symbols!();

ctor::declarative::ctor! {
    // SAFETY: registering only allocates and takes a lock, which work before `main`. It is in the
    // exports' module, so that a static link takes it along with them.
    #[ctor(unsafe)]
    fn add_built_ins() {
        packrt_llm::register();
        #[cfg(windows)]
        stay_loaded();
    }
}

/// Worker threads and loaded libraries keep addresses in this one, so `FreeLibrary` must leave it.
#[cfg(windows)]
fn stay_loaded() {
    use windows_sys::Win32::System::LibraryLoader::*;
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    // SAFETY: with these flags the name is only an address inside this library.
    unsafe { GetModuleHandleExW(flags, stay_loaded as *const u16, &mut std::ptr::null_mut()) };
}
