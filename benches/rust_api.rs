//! The overhead of the Rust API.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use packrt::{DataType, Device, Model, Module, Tensor, Value, registry};

fn overheads(criterion: &mut Criterion) {
    packrt::register("bench.sum_of_three", |a: i64, b: i64, c: i64| a + b + c).unwrap();
    let sum = registry::get("bench.sum_of_three").unwrap();
    criterion.bench_function("typed_call", |bencher| {
        bencher.iter(|| sum.call::<i64>((black_box(1), 2, 3)).unwrap())
    });
    criterion.bench_function("lookup", |bencher| {
        bencher.iter(|| registry::get(black_box("bench.sum_of_three")).unwrap())
    });
    criterion.bench_function("tensor_1KiB", |bencher| {
        bencher.iter(|| Tensor::empty(black_box([16, 16]), DataType::F32, Device::CPU).unwrap())
    });

    // SAFETY: the library was compiled from this project's own sources.
    let module = unsafe {
        Module::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/modern/mlp.so"))
    };
    let (model, input) = (
        Model::new(&module.unwrap(), Device::CPU).unwrap(),
        Tensor::zeros::<f32>([1, 16], Device::CPU).unwrap(),
    );
    criterion.bench_function("small_mlp", |bencher| {
        bencher.iter(|| model.call::<Value>("main", (&input,)).unwrap())
    });
}

criterion_group!(benches, overheads);
criterion_main!(benches);
