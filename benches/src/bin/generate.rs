//! Nanoseconds for prompts of 32, 256 and 3,000 tokens, and for each token after them.
//! With several callers, only the first.
//!
//! Usage: generate FOLDER [CALLERS]

use std::sync::Barrier;
use std::time::Instant;

use packrt::{Device, Module, Result};
use packrt_llm::{LanguageModel, Prompt, Sampling, library_in};

const DECODED: usize = 64;

/// The times of the first token and of the last. No two variants share a prefix.
fn time(
    model: &LanguageModel,
    variant: u32,
    prompt: u32,
    tokens: usize,
    ready: &Barrier,
) -> Result<[Instant; 2]> {
    let prompt = Vec::from_iter((0..prompt).map(|at| 100 + at * 37 % 40_000 + variant));
    let (mut sampling, mut first) = (Sampling::default(), None);
    (sampling.temperature, sampling.max_tokens) = (Some(0.0), Some(tokens));
    let generation = model.generate(Prompt::Tokens(&prompt), &sampling)?;
    let generation = generation.with_logits(|done, logits| {
        if done.is_empty() {
            ready.wait();
            first = Some(Instant::now());
        }
        // The special tokens, one of which would end the text.
        logits[..17].fill(f32::NEG_INFINITY);
        Ok(())
    });
    generation.collect::<Result<String>>()?;
    Ok([first.expect("it made a token"), Instant::now()])
}

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let callers: u32 = args.get(1).map_or(1, |count| count.parse().expect("a number"));
    // SAFETY: the benchmark has just compiled this library.
    let module = unsafe { Module::load(library_in(&args[0])?) }?;
    let (model, alone) = (&LanguageModel::new(&module, &args[0], Device::CPU)?, Barrier::new(1));

    time(model, 0, 256, 1, &alone)?;
    if callers == 1 {
        let count = if std::env::var_os("BENCH_ONLY_SHORT").is_some() { 2 } else { 3 };
        for (variant, prompt) in [(1, 32), (2, 256), (3, 3000)].into_iter().take(count) {
            let start = Instant::now();
            let [first, last] = time(model, variant, prompt, 1 + DECODED, &alone)?;
            println!("prompt{prompt} {}", (first - start).as_nanos());
            println!("token{prompt} {}", (last - first).as_nanos() / DECODED as u128);
        }
        return Ok(());
    }
    let ready = &Barrier::new(callers as usize);
    let times = std::thread::scope(|scope| {
        let spawn = |caller| scope.spawn(move || time(model, 2 + caller, 32, 1 + DECODED, ready));
        let threads = Vec::from_iter((0..callers).map(spawn));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>>>()
    })?;
    let whole = *times.iter().flatten().max().unwrap() - *times.iter().flatten().min().unwrap();
    println!("token32 {}", whole.as_nanos() / DECODED as u128 / u128::from(callers));
    Ok(())
}
