//! What only a look inside the driver can show. `tests/groups/{cuda,rocm}.sh` run this.
//!
//! Each test has a process of its own, since faults are sticky and the counters are global.

#[path = "../../../../rust/support/mod.rs"]
mod support;

mod captures;
mod common;
mod cuda;
mod double;
mod graphs;
mod manual;
mod rocm;
mod sharing;

use std::path::PathBuf;

use packrt::device::{KernelSignature, Program};
use packrt::{DataType, Device, DeviceKind, Function, Module, Tensor};

fn variable(name: &str) -> String {
    std::env::var(name).expect(name)
}

fn gpu(index: u32) -> Device {
    Device::new(variable("DOUBLE_KIND").parse().unwrap(), index)
}

fn by_vendor<T>(cuda: T, rocm: T) -> T {
    if gpu(0).kind() == DeviceKind::CUDA { cuda } else { rocm }
}

/// The major release that the double imitates.
fn release() -> u32 {
    variable("DOUBLE_RELEASE").parse().unwrap()
}

/// Writes each block's thread numbers in reverse, plus `base`, by way of dynamic shared memory.
const REVERSE: &str = r#"
extern "C" __global__ void __launch_bounds__(32) reverse(int base, int* out) {
    extern __shared__ int tile[];
    tile[threadIdx.x] = base + threadIdx.x;
    __syncthreads();
    out[blockIdx.x * blockDim.x + threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}"#;

/// It takes the base, the output, blocks, threads, a value for each of `tags`, and shared bytes.
fn reverse_in(format: &str, code: impl Into<Vec<u8>>, tags: &[&str]) -> Function {
    let tags = [&["blockIdx.x", "threadIdx.x"], tags, &["tir.use_dyn_shared_memory"]].concat();
    let signature = KernelSignature::new("reverse", &[DataType::I32, DataType::HANDLE], &tags);
    kernel(Program::new(format, code, [signature]))
}

fn reverse(tags: &[&str]) -> Function {
    reverse_in(by_vendor("cuda", "hip"), REVERSE, tags)
}

fn kernel(program: Program) -> Function {
    let name = program.kernels[0].name.clone();
    // SAFETY: the double checks the program and its launches.
    unsafe { Module::from_program(gpu(0).kind(), program) }.function(&name).unwrap()
}

fn integers(len: usize, device: Device) -> Tensor {
    Tensor::zeros::<i32>([len], device).unwrap()
}

#[track_caller]
fn assert_reverses(reverse: &Function, device: Device) {
    let out = integers(4, device);
    reverse.run((10, &out, 1, 4, 16)).unwrap();
    assert_eq!(out.to_vec::<i32>().unwrap(), [13, 12, 11, 10]);
}

/// Compiles `source`, which has `reverse` in it, and gives the image that the real compiler made.
fn compiled_image(source: &str) -> Vec<u8> {
    let source = format!("{source}\n__device__ int made_by_{};", std::process::id());
    assert_reverses(&reverse_in(by_vendor("cuda", "hip"), source.as_str(), &[]), gpu(0));
    let files = std::fs::read_dir(variable("DOUBLE_COMPILED")).unwrap();
    let mut paths = files.map(|file| file.unwrap().path());
    let is_ours = |path: &PathBuf| std::fs::read(path).is_ok_and(|text| text == source.as_bytes());
    std::fs::read(paths.find(is_ours).unwrap().with_extension("image")).unwrap()
}
