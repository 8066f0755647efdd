//! Text from a stream of tokens, less what may yet turn out to be half a character or a stop string.

use packrt::Result;

use super::tokenizer::Tokenizer;
use crate::checks::ensure;

const INCOMPLETE: char = char::REPLACEMENT_CHARACTER;
/// Enough for any character, which has at most four bytes.
const CONTEXT_TOKENS: usize = 4;

pub(super) struct Transcript {
    /// A token's text can depend on those before it, so the last few are decoded together.
    recent: Vec<u32>,
    /// How many bytes of their text have been taken.
    taken: usize,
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
        let text = tokenizer.decode(&recent)?;
        let taken = text.strip_suffix(INCOMPLETE).unwrap_or(&text).len();
        Ok(Self { recent, taken, is_open: taken < text.len(), held: String::new(), stops })
    }

    /// The text that is now certain, and whether a stop string follows it.
    pub(super) fn push(&mut self, token: u32, tokenizer: &Tokenizer) -> Result<(String, bool)> {
        self.recent.push(token);
        let text = tokenizer.decode(&self.recent)?;
        let whole = text.trim_end_matches(INCOMPLETE);
        if let Some(new) = whole.get(self.taken..).filter(|new| !new.is_empty()) {
            let prompts_own = new.strip_prefix(INCOMPLETE).filter(|_| self.is_open);
            self.held += prompts_own.unwrap_or(new);
            self.is_open = false;
            self.taken = whole.len();
            if whole.len() == text.len() {
                self.forget(tokenizer)?;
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

    /// Keeps the fewest last tokens that are whole characters.
    fn forget(&mut self, tokenizer: &Tokenizer) -> Result<()> {
        for start in (0..self.recent.len()).rev() {
            let text = tokenizer.decode(&self.recent[start..])?;
            if !text.is_empty() && !text.starts_with(INCOMPLETE) {
                self.recent.drain(..start);
                self.taken = text.len();
                break;
            }
        }
        Ok(())
    }
}
