//! A part of a reply, with its tokens.

use crate::probability::log_total;

/// Some text of a reply, and the tokens that came since the piece before.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// It is never half a character, and only the last piece's may be empty.
    pub text: String,
    /// Those of all the pieces are the reply's.
    pub tokens: Vec<u32>,
    /// One for each token, if [`Sampling::logprobs`](crate::Sampling::logprobs) asks for them.
    pub logprobs: Vec<Logprobs>,
}

/// Natural logarithms of the model's own probabilities, before any setting has changed them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// That of the token that was chosen.
    pub chosen: f32,
    /// The likeliest tokens, the best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn of(logits: &[f32], chosen: u32, count: usize) -> Self {
        let (total, mut top) = (log_total(logits), Vec::new());
        if count > 0 {
            let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
            top.extend((0..).zip(logits.iter().map(|logit| logit - total)));
            top.select_nth_unstable_by(count.min(logits.len()) - 1, order);
            top.truncate(count);
            top.shrink_to_fit();
            top.sort_unstable_by(order);
        }
        Self { chosen: logits[chosen as usize] - total, top }
    }
}
