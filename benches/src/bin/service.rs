//! A model's handle from Rust, on the models of `sessions.py`. Usage: `service (calls | sharing) FOLDER`

use std::hint::black_box;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use packrt::{Cancellation, Device, Model, Module, Tensor};

type Inputs = Vec<(&'static str, Tensor)>;

fn open(path: String) -> Model {
    // SAFETY: the benchmark compiled it.
    Model::new(&unsafe { Module::load(path) }.unwrap(), Device::CPU).unwrap()
}

fn tokens(batch: usize, length: usize) -> Inputs {
    let ones = Tensor::from_slice(&vec![1i64; batch * length], [batch, length]).unwrap();
    ["input_ids", "attention_mask", "token_type_ids"].map(|name| (name, ones.clone())).into()
}

fn mean(count: u32, mut call: impl FnMut()) -> u128 {
    (0..count / 4).for_each(|_| call());
    let start = Instant::now();
    (0..count).for_each(|_| call());
    (start.elapsed() / count).as_nanos()
}

fn calls(name: &str, model: &Model, inputs: &Inputs, count: u32) {
    let main = model.function("main").unwrap();
    let place = main.run(inputs).unwrap()[0].clone();
    println!("{name} {}", mean(count, || drop(black_box(main.run(inputs).unwrap()))));
    println!(
        "{name}_into {}",
        mean(count, || drop(main.run_into(inputs, &[(0, &place)]).unwrap()))
    );
    let awaited = || {
        let mut call = pin!(main.run_async(inputs));
        while call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            std::thread::yield_now();
        }
    };
    println!("{name}_async {}", mean(count, awaited));
}

/// Prints a small request's median beside a bulk one and alone, and the most that a deadline is passed by.
fn sharing(model: &Model) {
    let (small, bulk) = (model.with_threads(1).unwrap(), model.with_threads(1).unwrap());
    let median = || {
        let mut times =
            Vec::from_iter((0..101).map(|_| mean(1, || drop(small.run(&tokens(1, 16))))));
        times.sort_unstable();
        times[50]
    };
    let (alone, is_done) = (median(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                bulk.run(&tokens(16, 128)).unwrap();
            }
        });
        println!("beside {} {alone}", median());
        is_done.store(true, Relaxed);
    });
    let huge = tokens(128, 512);
    let overshoot = |wait| {
        let deadline = Instant::now() + Duration::from_millis(wait);
        Cancellation::at(deadline).run(|| model.run(&huge)).unwrap_err();
        deadline.elapsed().as_nanos()
    };
    println!(
        "deadline {} 10000000",
        [20, 90, 250, 500, 900].map(overshoot).into_iter().max().unwrap()
    );
}

fn main() {
    let [_, what, folder] = &Vec::from_iter(std::env::args())[..] else { panic!("two arguments") };
    let large = open(format!("{folder}/large.so"));
    if what == "sharing" {
        return sharing(&large);
    }
    let x = vec![("x", Tensor::zeros::<f32>([1, 32], Device::CPU).unwrap())];
    calls("tiny", &open(format!("{folder}/tiny.so")), &x, 100_000);
    calls("large", &large, &tokens(1, 32), 60);
}
