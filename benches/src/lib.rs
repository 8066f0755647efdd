//! What the device benchmarks share.

use std::time::Instant;

const ROUNDS: usize = 200;

/// Prints the best time for one operation of each side, over rounds of `count` that alternate.
pub fn compare(case: &str, count: usize, ours: impl Fn(usize), plain: impl Fn(usize)) {
    let mut best = [f64::INFINITY; 2];
    for _ in 0..ROUNDS {
        for (best, side) in best.iter_mut().zip([&ours as &dyn Fn(usize), &plain]) {
            let start = Instant::now();
            side(count);
            *best = best.min(start.elapsed().as_nanos() as f64 / count as f64);
        }
    }
    println!("{case} {:.0} {:.0}", best[0], best[1]);
}
