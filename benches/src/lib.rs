//! What the benchmarks in Rust share.

use std::time::Instant;

const ROUNDS: usize = 101;

/// Prints the time for one operation of each side, for each of many rounds of `count`.
pub fn compare(case: &str, count: usize, ours: impl Fn(usize), plain: impl Fn(usize)) {
    let time = |side: &dyn Fn(usize)| {
        let start = Instant::now();
        side(count);
        start.elapsed().as_nanos() as f64 / count as f64
    };
    let rounds = [(); ROUNDS].map(|()| (time(&ours), time(&plain)));
    rounds.iter().for_each(|(ours, plain)| println!("{case} {ours} {plain}"));
}
