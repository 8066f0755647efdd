//! Sharing opencl objects with the application.
