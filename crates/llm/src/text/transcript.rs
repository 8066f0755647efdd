//! Text from a stream of tokens, less what may yet turn out to be half a character or a stop string.

use packrt::Result;

use super::tokenizer::Tokenizer;
use crate::checks::ensure;

const INCOMPLETE: char = char::REPLACEMENT_CHARACTER;
/// Enough for a whole character and the start of another, of up to four bytes each.
const CONTEXT_TOKENS: usize = 8;

pub(super) struct Transcript {
    /// A token's text can depend on those before it, so the last few are decoded together.
    recent: Vec<u32>,
    /// How many of them only serve as context.
    settled: usize,
    /// The start of their text, which has been passed on.
    taken: String,
    /// Whether the prompt ended inside a character.
    is_open: bool,
    /// Text that may be the start of a stop string.
    held: String,
    stops: Vec<String>,
}

impl Transcript {
    /// `context` is what the text continues.
    pub(super) fn new(context: &[u32], stops: Vec<String>, tokenizer: &Tokenizer) -> Result<Self> {
        ensure!(!stops.contains(&String::new()), INPUT, "expected stop strings, got an empty one");
        let recent = context[context.len().saturating_sub(CONTEXT_TOKENS)..].to_vec();
        let is_open = tokenizer.decode(&recent)?.ends_with(INCOMPLETE);
        let (taken, held) = Default::default();
        let mut transcript = Self { recent, settled: 0, taken, is_open, held, stops };
        transcript.settle(tokenizer)?;
        Ok(transcript)
    }

    /// The text that is now certain, and whether a stop string follows it.
    pub(super) fn push(&mut self, token: u32, tokenizer: &Tokenizer) -> Result<(String, bool)> {
        self.recent.push(token);
        let text = tokenizer.decode(&self.recent)?;
        let (whole, is_whole) = (text.trim_end_matches(INCOMPLETE), !text.ends_with(INCOMPLETE));
        let new = match whole.strip_prefix(&self.taken) {
            Some(new) => new.to_owned(),
            // Some decoders spoil a whole run of bytes for one that is bad, the context's too.
            None if is_whole => tokenizer.decode(&self.recent[self.settled..])?,
            None => String::new(),
        };
        if !new.is_empty() {
            self.held += if self.is_open { new.trim_start_matches(INCOMPLETE) } else { &new };
            (self.taken, self.is_open) = (whole.to_owned(), false);
            if is_whole {
                self.settle(tokenizer)?;
            }
        }

        if let Some(at) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(at);
            return Ok((self.finish(), true));
        }
        let may_stop =
            |at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[*at..]));
        let doubtful = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        Ok((self.held.drain(..doubtful.unwrap_or(self.held.len())).collect(), false))
    }

    /// The rest, without any unfinished character.
    pub(super) fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    /// Keeps as context the fewest last tokens that start with a whole character.
    fn settle(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        let mut kept = (self.recent.len(), String::new());
        for start in (0..self.recent.len()).rev().take(CONTEXT_TOKENS) {
            let text = tokenizer.decode(&self.recent[start..])?;
            if !text.is_empty() && !text.starts_with(INCOMPLETE) {
                kept = (start, text.trim_end_matches(INCOMPLETE).to_owned());
                break;
            }
        }
        self.recent.drain(..kept.0);
        (self.settled, self.taken) = (self.recent.len(), kept.1);
        Ok(())
    }
}
