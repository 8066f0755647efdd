//! Sharing vulkan objects with the application.
