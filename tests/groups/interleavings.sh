# Model checking of the launch protocol, the storage state and the workspace stack.
cargo test --locked -p interleavings
