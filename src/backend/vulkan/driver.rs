//! The loader, and our instance.

use ash::vk;
use libloading::Library;

use super::error::Check;
use crate::backend::driver_file;
use crate::base::Once;
use crate::base::{Error, Result, error};

const OVERRIDE: &str = "PACKRT_VULKAN_LIBRARY";
const LIBRARIES: &[&str] = if cfg!(windows) {
    &["vulkan-1.dll"]
} else if cfg!(target_vendor = "apple") {
    &["libvulkan.1.dylib", "libMoltenVK.dylib"]
} else {
    // Android's has no version in its name.
    &["libvulkan.so.1", "libvulkan.so"]
};

pub(super) fn entry() -> Result<&'static ash::Entry> {
    static LOADED: Once<Result<(ash::Entry, Library)>> = Once::new();
    let loaded = LOADED.get_or_init(|| {
        let (library, path) = driver_file::open(
            "the Vulkan loader",
            OVERRIDE,
            LIBRARIES.iter().map(Into::into).collect(),
        )?;
        let lacking = |_| error!(RUNTIME, "{} is not a Vulkan loader", path.display());
        // SAFETY: the symbol has this type in every loader, and the library stays loaded.
        unsafe {
            let get_instance_proc_addr = *library.get("vkGetInstanceProcAddr").map_err(lacking)?;
            Ok((ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr }), library))
        }
    });
    loaded.as_ref().map(|(entry, _)| entry).map_err(Error::clone)
}

/// The newest release that both the loader and this back end know.
pub(super) fn version() -> Result<u32> {
    // SAFETY: the call has no precondition.
    let offered =
        unsafe { entry()?.try_enumerate_instance_version() }.check("vkEnumerateInstanceVersion")?;
    let offered = offered.filter(|version| *version >= vk::API_VERSION_1_1);
    let offered = offered
        .ok_or_else(|| error!(UNSUPPORTED, "expected a loader for Vulkan 1.1 or later, got 1.0"))?;
    Ok(offered.min(vk::API_VERSION_1_2))
}

/// Creates an instance, which is never destroyed.
pub(super) fn create_instance() -> Result<ash::Instance> {
    let entry = entry()?;
    // SAFETY: the call has no precondition.
    let offered = unsafe { entry.enumerate_instance_extension_properties(None) };
    let application = vk::ApplicationInfo::default().engine_name(c"packrt").api_version(version()?);
    let mut info = vk::InstanceCreateInfo::default().application_info(&application);
    // Layered drivers, such as MoltenVK, are only listed on request.
    let portability = [ash::khr::portability_enumeration::NAME.as_ptr()];
    if lists(&offered.unwrap_or_default(), ash::khr::portability_enumeration::NAME) {
        info = info
            .enabled_extension_names(&portability)
            .flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
    }
    // SAFETY: the structures are complete, and ask only for what is offered.
    unsafe { entry.create_instance(&info, None) }.check("looking for a driver, vkCreateInstance")
}

pub(super) fn lists(extensions: &[vk::ExtensionProperties], name: &std::ffi::CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}
