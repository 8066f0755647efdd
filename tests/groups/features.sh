# The library builds with no optional feature, and with each one alone.
for feature in '' cuda metal opencl redis rocm vulkan; do
    cargo check --locked -p packrt --no-default-features --features "$feature"
done
