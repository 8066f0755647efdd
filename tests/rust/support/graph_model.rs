//! `gpu/cuda-only/graph.so`, which runs the middle of four layers as a CUDA graph.

use packrt::{Device, Model, Tensor};

/// `factor` times the identity.
pub fn weight(factor: f32, device: Device) -> Tensor {
    let values: Vec<_> = (0..64).map(|at| if at % 9 == 0 { factor } else { 0.0 }).collect();
    Tensor::from_slice(&values, [8, 8]).unwrap().copy_to(device).unwrap()
}

pub fn input(rows: usize, value: f32, device: Device) -> Tensor {
    Tensor::from_slice(&vec![value; rows * 8], [rows, 8]).unwrap().copy_to(device).unwrap()
}

/// Calls the model with a weight that `factor` made.
#[track_caller]
pub fn check(model: &Model, rows: usize, value: f32, (weight, factor): (&Tensor, f32)) {
    let out: Tensor = model.call("main", (input(rows, value, model.device()), weight)).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), vec![value * factor.powi(4); rows * 8]);
}
