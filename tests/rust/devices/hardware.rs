//! What no double can show. `tests/gpu` picks those that suit the device.

#[path = "../support/graph_model.rs"]
mod graph_model;

use packrt::{Device, Model, Stream, Tensor, bf16, f16};

use crate::exported::library;
use crate::on_each_device;

fn on<T: packrt::Element>(device: Device, values: &[T], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap().copy_to(device).unwrap()
}

fn multiply_add<T: packrt::Element + PartialEq + std::fmt::Debug>(name: &str, from: fn(f32) -> T) {
    on_each_device(|device| {
        // Every result is exact in both types.
        let series = |value: fn(f32) -> f32| {
            Vec::from_iter((0..100u8).map(|at| from(value(f32::from(at % 9)))))
        };
        let [a, b, out] =
            [|x| x / 2.0, |x| 3.0 - x, |_| 99.0].map(|value| on(device, &series(value), &[100]));
        library("cuda-only", "numbers").function(name).unwrap().run((&a, &b, &out)).unwrap();
        assert_eq!(out.to_vec::<T>().unwrap(), series(|x| x / 2.0 * (4.0 - x)));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_float16() {
    multiply_add("float16", f16::from_f32);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_bfloat16() {
    multiply_add("bfloat16", bf16::from_f32);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_infinity() {
    on_each_device(|device| {
        let lowest = f32::NEG_INFINITY;
        let x = on(device, &[1.0, 2.0, lowest, lowest, -3e38, lowest], &[3, 2]);
        let out = on(device, &[0f32; 3], &[3]);
        library("cuda-only", "numbers").function("row_max").unwrap().run((&x, &out)).unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), [2.0, lowest, -3e38]);
    });
}

/// Two products of (3, 8) and (8, 4), which share a transposed right factor, added to ones.
fn multiply_with_cublas<T: packrt::Element, S: packrt::Element + PartialEq + std::fmt::Debug>(
    factor: fn(i8) -> T,
    sum: fn(i8) -> S,
) {
    let left = |row: usize, at: usize| (row * 3 + at) as i8 % 5 - 2;
    let right = |at: usize, column: usize| (at * 2 + column) as i8 % 3 - 1;
    let dot = |n: usize| (0..8).map(|at| left(n / 4, at) * right(at, n % 4)).sum::<i8>();
    let multiply = packrt::registry::get("tvm.contrib.cublas.batch_matmul").unwrap();
    on_each_device(|device| {
        let a = Vec::from_iter((0..48).map(|n| factor(left(n / 8, n % 8))));
        let b = Vec::from_iter((0..32).map(|n| factor(right(n % 8, n / 8))));
        let (a, b) = (on(device, &a, &[2, 3, 8]), on(device, &b, &[1, 4, 8]));
        let out = on(device, &Vec::from_iter((0..24).map(|_| sum(1))), &[2, 3, 4]);
        multiply.run((&a, &b, &out, false, true, 1.0, 1.0)).unwrap();
        assert_eq!(out.to_vec::<S>().unwrap(), Vec::from_iter((0..24).map(|n| sum(dot(n) + 1))));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU and cuBLAS"]
fn cuda_blas_takes_each_type() {
    let (half, brain) = (|n| f16::from_f32(f32::from(n)), |n| bf16::from_f32(f32::from(n)));
    multiply_with_cublas(f32::from, f32::from);
    multiply_with_cublas(f64::from, f64::from);
    multiply_with_cublas(half, half);
    multiply_with_cublas(half, f32::from);
    multiply_with_cublas(brain, brain);
    multiply_with_cublas(|n| n, i32::from);
    multiply_with_cublas(|n| n, f32::from);
}

#[test]
#[ignore = "needs an NVIDIA GPU and cuBLAS"]
fn cuda_blas_from_tvms_code() {
    on_each_device(|device| {
        let a = on(device, &[1f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[3, 2]);
        let (b, out) = (on(device, &[1f32, 10.0, 100.0], &[3, 1]), on(device, &[9f32; 2], &[2, 1]));
        let previous = Stream::new(device).unwrap().make_current().unwrap();
        previous.synchronize().unwrap();
        library("cuda-only", "cublas").function("cublas").unwrap().run((&a, &b, &out)).unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), [531.0, 642.0]);
        previous.make_current().unwrap();
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_graphs_from_several_threads() {
    on_each_device(|device| {
        let model = Model::new(&library("cuda-only", "graph"), device).unwrap();
        let weights = [2.0, 3.0].map(|factor| (graph_model::weight(factor, device), factor));
        let work = |worker: u8| {
            if worker > 1 {
                Stream::new(device).unwrap().make_current().unwrap();
            }
            for round in 0..200 {
                let (weight, factor) = &weights[round % 2];
                graph_model::check(
                    &model,
                    1 + round % 5,
                    f32::from(worker) + round as f32,
                    (weight, *factor),
                );
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|worker| _ = scope.spawn(move || work(worker))));
    });
}

#[test]
#[ignore = "needs compute capability 9.0"]
fn hopper_tensor_map() {
    on_each_device(|device| {
        let numbers: Vec<_> = (0..513u16).map(f32::from).collect();
        let [x, out] = [&numbers[..512], &[0.0; 512]].map(|values| on(device, values, &[32, 16]));
        library("cuda-only", "tiles").function("tiles").unwrap().run((&x, &out)).unwrap();
        assert_eq!(out.to_vec::<f32>().unwrap(), numbers[1..]);
    });
}

#[test]
#[ignore = "needs compute capability 9.0 and NVRTC 13"]
fn hopper_required_block() {
    on_each_device(|device| {
        // The rows after the kernel's own show a grid that is too large.
        let out = on(device, &[-1; 256], &[8, 32]);
        let ranks = library("cuda-only", "ranks").function("ranks").unwrap();
        ranks.run((out.slice(0, ..4).unwrap(),)).unwrap();
        let expected = (0..256).map(|at| if at < 128 { at / 32 % 2 * 100 + at % 32 } else { -1 });
        assert_eq!(out.to_vec::<i32>().unwrap(), expected.collect::<Vec<_>>());
    });
}

/// The bundle's script reads this, to choose the files for the device.
#[test]
#[ignore = "needs a GPU"]
fn architecture() {
    on_each_device(|device| {
        let architecture = &device.info().unwrap().architecture;
        assert!(!architecture.is_empty());
        println!("architecture: {architecture}");
    });
}
