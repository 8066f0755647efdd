//! The samplers. They compute on the host, and take tensors on any device.

use packrt::{Result, Tensor, TensorRef};

use super::add;
use crate::checks::{ensure, error};
use crate::probability::{draw, draw_in_order, penalize_repetition, softmax};

type T<'a> = TensorRef<'a>;

fn row(tensor: T<'_>) -> Result<Vec<f32>> {
    let shape = tensor.shape();
    let is_row = shape.last() == Some(&tensor.len());
    ensure!(is_row, VALUE, "expected one row, with 1 for any leading axes, got {shape:?}");
    tensor.to_vec()
}

/// Changes the logit of each token. `change` also gets the token's place in the list.
fn adjust(logits: T<'_>, tokens: T<'_>, change: impl Fn(&mut f32, usize)) -> Result<()> {
    let mut values = row(logits)?;
    let count = values.len();
    for (place, token) in tokens.to_vec::<i32>()?.into_iter().enumerate() {
        let logit = usize::try_from(token).ok().and_then(|token| values.get_mut(token));
        change(
            logit.ok_or_else(|| error!(INDEX, "expected a token below {count}, got {token}"))?,
            place,
        );
    }
    logits.copy_from_slice(&values)
}

pub(super) fn add_all() {
    add("sample_top_p_from_logits", |logits: T<'_>, temperature: f64, top_p: f64, uniform: f64| {
        let mut chances = row(logits)?;
        softmax(&mut chances, temperature)?;
        draw(&chances, usize::MAX, top_p, uniform)
    });
    add("sample_top_p_from_prob", |chances: T<'_>, top_p: f64, uniform: f64| {
        draw(&row(chances)?, usize::MAX, top_p, uniform)
    });
    add("multinomial_from_uniform", multinomial);
    add("apply_softmax_with_temperature", |logits: T<'_>, temperature: f64| {
        let mut values = row(logits)?;
        softmax(&mut values, temperature)?;
        logits.copy_from_slice(&values)
    });
    add("apply_repetition_penalty", |logits: T<'_>, tokens: T<'_>, penalty: f32| {
        ensure!(penalty > 0.0, VALUE, "expected a penalty above 0, got {penalty}");
        adjust(logits, tokens, |logit, _| penalize_repetition(logit, penalty))
    });
    add(
        "apply_presence_and_frequency_penalty",
        |logits: T<'_>, tokens: T<'_>, counts: T<'_>, presence: f64, frequency: f64| {
            let (counts, expected) = (counts.to_vec::<i32>()?, tokens.len());
            let given = counts.len();
            ensure!(given == expected, VALUE, "expected {expected} frequencies, got {given}");
            let cost = |place: usize| f64::from(counts[place]) * frequency + presence;
            adjust(logits, tokens, |logit, place| *logit -= cost(place) as f32)
        },
    );
}

fn multinomial(chances: T<'_>, uniforms: T<'_>) -> Result<Tensor> {
    let (shape, rows) = (chances.shape(), uniforms.len());
    let width = shape.last().map_or(0, |width| *width);
    ensure!(
        width > 0 && chances.len() / width == rows,
        VALUE,
        "expected a row of probabilities for each of {rows} samples, got {shape:?}"
    );
    let (chances, uniforms) = (chances.to_vec::<f32>()?, uniforms.to_vec::<f32>()?);
    let draws = chances.chunks(width).zip(uniforms);
    let tokens = draws.map(|(row, uniform)| Ok(draw_in_order(row, uniform.into())? as i64));
    Tensor::from_slice(&tokens.collect::<Result<Vec<_>>>()?, [rows, 1])
}
