//! The optional features that compute shaders use. A device gets all of those that it offers.

use ash::vk;
use spirv::Capability;

#[derive(Clone, Copy, Default)]
pub(super) struct Features {
    pub(super) core: vk::PhysicalDeviceFeatures,
    pub(super) v1_1: vk::PhysicalDeviceVulkan11Features<'static>,
    pub(super) v1_2: vk::PhysicalDeviceVulkan12Features<'static>,
}

/// Lists each feature as `the SPIR-V capability that needs it => set.field "Vulkan's name"`.
macro_rules! optional {
    ($($capability:ident => $set:ident.$field:ident $name:literal,)*) => {
        impl Features {
            fn optional_part(&self) -> Self {
                let mut part = Self::default();
                $(part.$set.$field = self.$set.$field;)*
                part
            }

            /// The feature that `capability` needs, if that is absent.
            pub(super) fn lack_for(&self, capability: u32) -> Option<String> {
                let subgroups = Capability::GroupNonUniform as u32..=Capability::GroupNonUniformQuad as u32;
                match Capability::from_u32(capability) {
                    $(Some(Capability::$capability) => (self.$set.$field == vk::FALSE).then(|| $name.into()),)*
                    // These have no switch.
                    Some(Capability::Matrix | Capability::Shader) => None,
                    _ if subgroups.contains(&capability) => None,
                    _ => Some(format!("behind SPIR-V capability {capability}")),
                }
            }
        }
    };
}

optional! {
    Float16 => v1_2.shader_float16 "shaderFloat16",
    Float64 => core.shader_float64 "shaderFloat64",
    Int64 => core.shader_int64 "shaderInt64",
    Int64Atomics => v1_2.shader_buffer_int64_atomics "shaderBufferInt64Atomics",
    Int16 => core.shader_int16 "shaderInt16",
    Int8 => v1_2.shader_int8 "shaderInt8",
    StorageBuffer16BitAccess => v1_1.storage_buffer16_bit_access "storageBuffer16BitAccess",
    UniformAndStorageBuffer16BitAccess => v1_1.uniform_and_storage_buffer16_bit_access "uniformAndStorageBuffer16BitAccess",
    StoragePushConstant16 => v1_1.storage_push_constant16 "storagePushConstant16",
    VariablePointersStorageBuffer => v1_1.variable_pointers_storage_buffer "variablePointersStorageBuffer",
    VariablePointers => v1_1.variable_pointers "variablePointers",
    StorageBuffer8BitAccess => v1_2.storage_buffer8_bit_access "storageBuffer8BitAccess",
    UniformAndStorageBuffer8BitAccess => v1_2.uniform_and_storage_buffer8_bit_access "uniformAndStorageBuffer8BitAccess",
    StoragePushConstant8 => v1_2.storage_push_constant8 "storagePushConstant8",
    VulkanMemoryModel => v1_2.vulkan_memory_model "vulkanMemoryModel",
    VulkanMemoryModelDeviceScope => v1_2.vulkan_memory_model_device_scope "vulkanMemoryModelDeviceScope",
}

impl Features {
    /// The features to turn on.
    ///
    /// # Safety
    /// `physical` is a Vulkan 1.2 device of `instance`.
    pub(super) unsafe fn of(instance: &ash::Instance, physical: vk::PhysicalDevice) -> Self {
        let mut all = Self::default();
        let mut chain = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut all.v1_1)
            .push_next(&mut all.v1_2);
        // SAFETY: `physical` is a Vulkan 1.2 device of `instance`, so it knows the whole chain.
        unsafe { instance.get_physical_device_features2(physical, &mut chain) };
        all.core = chain.features;
        let mut chosen = all.optional_part();
        // Vulkan 1.2 guarantees these three.
        chosen.v1_2.timeline_semaphore = vk::TRUE;
        chosen.v1_2.shader_subgroup_extended_types = vk::TRUE;
        chosen.v1_2.uniform_buffer_standard_layout = vk::TRUE;
        chosen
    }
}
