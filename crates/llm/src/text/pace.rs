//! How much of a prompt may go into a step while replies are being read.

use std::time::{Duration, Instant};

/// Such a step may take this many times as long as one without a prompt.
const SLOWDOWN: f64 = 3.0;
/// Fewer would spend most of a step on reading the weights.
const FEWEST_TOKENS: usize = 16;
/// Replies that have not advanced for this long have no reader who is waiting.
const ATTENTION: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Pace {
    /// Seconds for a step that has one token of each sequence.
    usual: f64,
    tokens: usize,
    last_reply: Option<Instant>,
}

impl Pace {
    /// The most tokens for the next step, if some reply has begun and not ended.
    pub(super) fn allowance(&self) -> Option<usize> {
        self.last_reply
            .filter(|last| last.elapsed() < ATTENTION)
            .map(|_| self.tokens.max(FEWEST_TOKENS))
    }

    pub(super) fn note_reply(&mut self) {
        self.last_reply = Some(Instant::now());
    }

    pub(super) fn note_step(&mut self, tokens: usize, sequences: usize, time: Duration) {
        let seconds = time.as_secs_f64();
        if tokens == sequences {
            // One step that the system held up says little.
            let known = if self.usual == 0.0 { seconds } else { self.usual };
            self.usual = 0.75 * known + 0.25 * seconds.min(2.0 * known);
        } else if tokens >= FEWEST_TOKENS {
            let fitting = tokens as f64 * (SLOWDOWN * self.usual / seconds).min(2.0);
            self.tokens = (fitting as usize + 2) / 4 * 4;
        }
    }
}
