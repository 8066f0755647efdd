//! Nanoseconds for a reply beside a long prompt, and for one that has a schema, each with its baseline.
//!
//! Usage: chat FOLDER

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use packrt::{Device, Module, Result};
use packrt_llm::{Constraint, LanguageModel, Prompt, Sampling, library_in};

const SCHEMA: &str = r#"{"type": "array", "minItems": 99, "items": {"type": "object",
    "required": ["name", "age", "note"], "additionalProperties": false, "properties": {
    "name": {"type": "string"}, "age": {"type": "integer"}, "note": {"type": "string"}}}}"#;

fn endless(tokens: usize) -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.max_tokens) = (Some(0.0), Some(tokens));
    sampling.logit_bias.extend((0..17).map(|special| (special, f32::NEG_INFINITY)));
    sampling
}

/// Gives `note` the time before each token but the first, until it says to stop.
fn gaps(
    model: &LanguageModel,
    sampling: &Sampling,
    mut note: impl FnMut(Duration) -> bool + Send,
) -> Result<()> {
    let (mut last, stop) = (None, packrt::Cancellation::new());
    let generation =
        model.generate(Prompt::Text("Some people, in JSON: "), sampling)?.with_logits(|_, _| {
            let now = Instant::now();
            if last.replace(now).is_some_and(|last| !note(now - last)) {
                stop.cancel();
            }
            Ok(())
        });
    let _stopped = stop.run(|| generation.collect::<Result<String>>());
    Ok(())
}

fn mean_gap(model: &LanguageModel, sampling: &Sampling) -> Result<u128> {
    let mut all = Vec::new();
    gaps(model, sampling, |gap| {
        all.push(gap.as_nanos());
        true
    })?;
    assert_eq!(all.len(), 127);
    Ok(all.iter().sum::<u128>() / 127)
}

fn prompt_time(model: &LanguageModel, variant: u32) -> Result<u128> {
    let (prompt, start) =
        (Vec::from_iter((0..1500).map(|at| 100 + at * 37 % 40_000 + variant)), Instant::now());
    model.generate(Prompt::Tokens(&prompt), &endless(1))?.collect::<Result<String>>()?;
    Ok(start.elapsed().as_nanos())
}

fn main() -> Result<()> {
    let folder = std::env::args().nth(1).expect("a folder");
    // SAFETY: the benchmark has just compiled this library.
    let model =
        LanguageModel::new(&unsafe { Module::load(library_in(&folder)?) }?, &folder, Device::CPU)?;
    let mut guided = endless(128);
    guided.constraint = Some(Constraint::JsonSchema(SCHEMA.into()));
    mean_gap(&model, &guided)?;
    let usual = mean_gap(&model, &endless(128))?;
    println!("schema {} {usual}", mean_gap(&model, &guided)?);

    prompt_time(&model, 0)?;
    let (alone, is_done, mut longest) =
        (prompt_time(&model, 1)?, AtomicBool::new(false), Duration::ZERO);
    let beside = std::thread::scope(|scope| {
        let note = |gap| {
            longest = longest.max(gap);
            !is_done.load(Relaxed)
        };
        scope.spawn(|| gaps(&model, &endless(4000), note));
        std::thread::sleep(Duration::from_nanos(20 * usual as u64));
        prompt_time(&model, 2).inspect(|_| is_done.store(true, Relaxed))
    })?;
    println!("gap {} {usual}\nprompt {beside} {alone}", longest.as_nanos());
    Ok(())
}
