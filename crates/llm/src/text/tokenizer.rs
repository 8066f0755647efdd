//! Between text and tokens.

use std::collections::BTreeSet;

use packrt::Result;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::checks::error;

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The texts of the tokens that have a meaning of their own, such as the end of a turn.
    specials: Vec<String>,
}

impl Tokenizer {
    pub(super) fn parse(json: &str) -> Result<Self> {
        let inner = tokenizers::from_str(json).map_err(|cause| error!(VALUE, "{cause}"))?;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let specials =
            added.filter(|(_, token)| token.special && token.content.chars().count() > 1);
        Ok(Self { specials: specials.map(|(_, token)| token.content).collect(), inner })
    }

    /// With the tokens that the tokenizer puts round any text.
    pub(super) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, EncodeOptions::default())
    }

    fn encode_with(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let encodings = self.inner.encode(text, &options.without_padding().without_truncation());
        let encodings = encodings.wait().map_err(|cause| error!(VALUE, "tokenizing: {cause}"))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// Puts `mark` inside the text of each special token, so that it stays text.
    pub(super) fn shield(&self, text: &str, mark: char) -> String {
        self.specials.iter().fold(text.to_owned(), |text, special| {
            let (first, rest) = special.split_at(special.chars().next().map_or(0, char::len_utf8));
            text.replace(special, &format!("{first}{mark}{rest}"))
        })
    }

    /// The tokens of a rendered chat, whose messages went through `shield`.
    pub(super) fn encode_shielded(&self, text: &str, mark: char) -> Result<Vec<u32>> {
        if !text.contains(mark) {
            return self.encode_with(text, EncodeOptions::no_specials());
        }
        let found = || self.specials.iter().flat_map(|special| text.match_indices(special));
        let starts: BTreeSet<_> = found().map(|(at, _)| at).collect();
        let ends: BTreeSet<_> = found().map(|(at, special)| at + special.len()).collect();
        let (mut tokens, mut done) = (Vec::new(), 0);
        // Only the stretches between two special tokens that have a mark are encoded apart.
        while let Some(at) = text[done..].find(mark).map(|at| done + at) {
            let start = ends.range(done..=at).next_back().map_or(done, |end| *end);
            let end = starts.range(at..).next().map_or(text.len(), |start| *start);
            let as_text = EncodeOptions::no_specials().with_encode_special_tokens(true);
            tokens.extend(self.encode_with(&text[done..start], EncodeOptions::no_specials())?);
            tokens.extend(self.encode_with(&text[start..end].replace(mark, ""), as_text)?);
            done = end;
        }
        tokens.extend(self.encode_with(&text[done..], EncodeOptions::no_specials())?);
        Ok(tokens)
    }

    /// The special token that has this text.
    pub(super) fn special(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text).filter(|_| self.specials.iter().any(|special| special == text))
    }

    /// Without the special tokens.
    pub(super) fn decode(&self, tokens: &[u32]) -> Result<String> {
        let options = DecodeOptions::default().with_skip_special_tokens(true);
        self.inner.decode(tokens, &options).map_err(|cause| error!(VALUE, "decoding: {cause}"))
    }
}
