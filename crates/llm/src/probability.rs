//! From logits to a token.

use packrt::Result;

use crate::checks::{ensure, error};

/// Below this temperature the likeliest token is taken.
pub(crate) const COLDEST: f64 = 1e-6;

/// The first of the largest logits. Minus infinity rules a token out.
pub(crate) fn likeliest(logits: &[f32]) -> Result<usize> {
    let (mut best, mut largest) = (None, f32::NEG_INFINITY);
    for (token, &logit) in logits.iter().enumerate() {
        if logit > largest || logit.is_nan() {
            ensure!(logit.is_finite(), VALUE, "expected a number as logit {token}, got {logit}");
            (best, largest) = (Some(token), logit);
        }
    }
    best.ok_or_else(|| error!(VALUE, "expected a possible token, but no logit is above -inf"))
}

/// What logits are multiplied by. It is never zero, which would make NaN of minus infinity.
pub(crate) fn inverse(temperature: f64) -> f32 {
    (temperature.recip() as f32).max(f32::MIN_POSITIVE)
}

pub(crate) fn softmax(logits: &mut [f32], temperature: f64) -> Result<()> {
    ensure!(temperature >= 0.0, VALUE, "expected a temperature of 0 or more, got {temperature}");
    let best = likeliest(logits)?;
    if temperature < COLDEST {
        logits.fill(0.0);
        logits[best] = 1.0;
        return Ok(());
    }
    let (largest, scale) = (logits[best], inverse(temperature));
    logits.iter_mut().for_each(|logit| *logit = ((*logit - largest) * scale).exp());
    let share = sum(logits.iter().copied()).recip() as f32;
    logits.iter_mut().for_each(|weight| *weight *= share);
    Ok(())
}

/// What is taken from logits to make logarithms of probabilities.
#[cfg(feature = "text")]
pub(crate) fn log_total(logits: &[f32]) -> f32 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    largest + sum(logits.iter().map(|logit| (logit - largest).exp())).ln() as f32
}

pub(crate) fn penalize_repetition(logit: &mut f32, penalty: f32) {
    *logit = if *logit <= 0.0 { *logit * penalty } else { *logit / penalty };
}

fn sum(numbers: impl Iterator<Item = f32>) -> f64 {
    numbers.map(f64::from).sum()
}

/// The token at `uniform`, from 0 to 1, among the fewest likeliest ones that reach `top_p` of the
/// `top_k` likeliest.
pub(crate) fn draw(chances: &[f32], top_k: usize, top_p: f64, uniform: f64) -> Result<usize> {
    draw_above(chances, top_k, top_p, 0.0, uniform)
}

/// Likewise, and of those only among the ones whose chance is at least `least`.
pub(crate) fn draw_above(
    chances: &[f32],
    top_k: usize,
    top_p: f64,
    least: f32,
    uniform: f64,
) -> Result<usize> {
    ensure!((0.0..=1.0).contains(&top_p), VALUE, "expected a top-p from 0 to 1, got {top_p}");
    ensure!((0.0..=1.0).contains(&uniform), VALUE, "expected a sample from 0 to 1, got {uniform}");
    let order = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut tokens = possible(chances)?;
    if top_k < tokens.len() {
        tokens.select_nth_unstable_by(top_k, order);
        tokens.truncate(top_k);
    }
    if top_p == 1.0 && least > 0.0 {
        tokens.retain(|token| token.1 >= least);
    }
    let total = sum(tokens.iter().map(|token| token.1));
    // The draw lies within this share. Tokens that cannot add up to the rest need no sorting.
    let share = if top_p < 1.0 { top_p } else { uniform };
    let negligible = (1.0 - share) * total / tokens.len() as f64 / 2.0;
    tokens.retain(|token| f64::from(token.1) >= negligible);
    tokens.sort_unstable_by(order);
    if top_p == 1.0 {
        return Ok(pick(&tokens, uniform * total));
    }
    let mut reached = 0.0;
    let last = tokens.iter().position(|token| {
        reached += f64::from(token.1);
        reached >= top_p * total
    });
    tokens.truncate(last.map_or(usize::MAX, |last| last + 1));
    tokens.retain(|token| token.1 >= least);
    Ok(pick(&tokens, uniform * sum(tokens.iter().map(|token| token.1))))
}

/// The first token at which the chances, in their own order, add up to more than `uniform`.
pub(crate) fn draw_in_order(chances: &[f32], uniform: f64) -> Result<usize> {
    Ok(pick(&possible(chances)?, uniform))
}

fn possible(chances: &[f32]) -> Result<Vec<(usize, f32)>> {
    if let Some(odd) = chances.iter().find(|chance| !(0.0..f32::INFINITY).contains(*chance)) {
        return Err(error!(VALUE, "expected probabilities, got {odd} among them"));
    }
    let tokens = Vec::from_iter(chances.iter().copied().enumerate().filter(|token| token.1 > 0.0));
    ensure!(!tokens.is_empty(), VALUE, "expected a probability above 0, got none");
    Ok(tokens)
}

fn pick(tokens: &[(usize, f32)], mut left: f64) -> usize {
    let found = tokens.iter().find(|token| {
        left -= f64::from(token.1);
        left < 0.0
    });
    found.unwrap_or(&tokens[tokens.len() - 1]).0
}
