//! Between text and tokens.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use once_cell::race::OnceBox;
use packrt::Result;
use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions};

use super::folder;
use crate::checks::error;

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The tokens that have a meaning of their own, and so must not come from a message.
    markers: Vec<Marker>,
    /// Its file, from which what few generations need is built late.
    pub(super) json: String,
    /// If a marker is not flagged as special, a tokenizer in which all of them are.
    unflagged: Option<OnceBox<tokenizers::Tokenizer>>,
}

struct Marker {
    id: u32,
    text: String,
    is_special: bool,
    /// Whether other spellings may stand for it.
    is_normalized: bool,
}

fn parse(json: &str) -> Result<tokenizers::Tokenizer> {
    tokenizers::from_str(json).map_err(|cause| error!(VALUE, "{cause}"))
}

fn encode(inner: &tokenizers::Tokenizer, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
    let encodings = inner.encode(text, &options.without_padding().without_truncation());
    let encodings = encodings.wait().map_err(|cause| error!(VALUE, "tokenizing: {cause}"))?;
    Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
}

impl Tokenizer {
    /// The markers are the special tokens, and the added ones that `turn_markers` has.
    pub(super) fn parse(json: &str, turn_markers: &str) -> Result<Self> {
        let inner = parse(json)?;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        // Runs of spaces and ordinary words may be added tokens too.
        let is_markup = |text: &str| {
            text.contains(|it: char| !it.is_alphanumeric() && !it.is_whitespace() && it != '▁')
        };
        let markers = added.filter(|(_, it)| {
            let text = &it.content;
            text.chars().count() > 1
                && (it.special || is_markup(text) && turn_markers.contains(text))
        });
        let markers: Vec<_> = markers
            .map(|(id, it)| Marker {
                id,
                text: it.content,
                is_special: it.special,
                is_normalized: it.normalized,
            })
            .collect();
        let has_unflagged = markers.iter().any(|marker| !marker.is_special);
        Ok(Self { inner, markers, json: json.into(), unflagged: has_unflagged.then(OnceBox::new) })
    }

    /// With the tokens that the tokenizer puts round any text.
    pub(super) fn encode(&self, text: &str) -> Result<Vec<u32>> {
        encode(&self.inner, text, EncodeOptions::default())
    }

    /// The markers that are not special, and so may be part of the model's own replies.
    pub(super) fn unflagged_markers(&self) -> Vec<u32> {
        self.markers.iter().filter(|marker| !marker.is_special).map(|marker| marker.id).collect()
    }

    /// Puts `mark` inside the text of each marker that is not `spared`, so that it stays text.
    pub(super) fn shield(&self, text: &str, mark: char, spared: &[u32]) -> String {
        let markers = self.markers.iter().filter(|marker| !spared.contains(&marker.id));
        markers.fold(text.to_owned(), |text, Marker { text: marker, .. }| {
            let (first, rest) = marker.split_at(marker.chars().next().map_or(0, char::len_utf8));
            text.replace(marker, &format!("{first}{mark}{rest}"))
        })
    }

    /// Puts `mark` after each letter that a marker starts with, whatever follows.
    pub(super) fn shield_starts(&self, text: &str, mark: char) -> String {
        let starts = BTreeSet::from_iter(self.markers.iter().flat_map(|it| it.text.chars().next()));
        starts.iter().fold(text.to_owned(), |text, it| text.replace(*it, &format!("{it}{mark}")))
    }

    pub(super) fn count_markers(&self, text: &str) -> usize {
        self.found_in(text).count()
    }

    /// The tokens of a rendered chat, whose messages went through `shield`.
    pub(super) fn encode_shielded(&self, text: &str, mark: char) -> Result<Vec<u32>> {
        let tokens = self.encode_around(text, text.match_indices(mark).map(|(at, _)| at), mark)?;
        let is_forged = |marker: &Marker| {
            let count = tokens.iter().filter(|token| **token == marker.id).count();
            count > 0 && count > text.matches(&marker.text).count()
        };
        if !self.markers.iter().filter(|marker| marker.is_normalized).any(is_forged) {
            return Ok(tokens);
        }
        let ends = self.found_in(text).map(|place| place.end);
        self.encode_around(text, ends.chain([0]).collect::<BTreeSet<_>>().into_iter(), mark)
    }

    fn found_in(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let found = self.markers.iter().flat_map(move |marker| text.match_indices(&marker.text));
        found.map(|(at, marker)| at..at + marker.len())
    }

    /// Each stretch between two markers that holds one of the `doubtful` places is plain text.
    fn encode_around(
        &self,
        text: &str,
        doubtful: impl Iterator<Item = usize>,
        mark: char,
    ) -> Result<Vec<u32>> {
        let mut doubtful = doubtful.peekable();
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = match doubtful.peek() {
            Some(_) => self.found_in(text).map(|place| (place.start, place.end)).unzip(),
            None => Default::default(),
        };
        let (mut tokens, mut done) = (Vec::new(), 0);
        for at in doubtful {
            if at < done {
                continue;
            }
            let start = ends.range(done..=at).next_back().map_or(done, |end| *end);
            let end = starts.range(at..).next().map_or(text.len(), |start| *start);
            tokens.extend(encode(&self.inner, &text[done..start], EncodeOptions::no_specials())?);
            tokens.extend(self.encode_plain(&text[start..end].replace(mark, ""))?);
            done = end;
        }
        tokens.extend(encode(&self.inner, &text[done..], EncodeOptions::no_specials())?);
        Ok(tokens)
    }

    fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let as_text = EncodeOptions::no_specials().with_encode_special_tokens(true);
        let (mut tokens, spelt) = (Vec::new(), self.markers.iter());
        let spelt: Vec<_> = spelt.filter(|marker| text.contains(&marker.text)).collect();
        for token in encode(self.flagged()?, text, as_text)? {
            // A Unigram vocabulary has its markers as ordinary pieces too.
            let Some(marker) = spelt.iter().find(|marker| marker.id == token) else {
                tokens.push(token);
                continue;
            };
            let letters = marker.text.chars().map(|letter| self.token(&letter.to_string()));
            tokens.extend(letters.collect::<Option<Vec<_>>>().ok_or_else(|| {
                error!(INPUT, "a message has `{}`, which cannot be spelt as text", marker.text)
            })?);
        }
        Ok(tokens)
    }

    /// Only a special token can be read as plain text. Few chats need this, so it is built late.
    fn flagged(&self) -> Result<&tokenizers::Tokenizer> {
        let Some(flagged) = &self.unflagged else { return Ok(&self.inner) };
        flagged.get_or_try_init(|| {
            let mut file: Value = folder::json(&self.json)?;
            for token in file["added_tokens"].as_array_mut().into_iter().flatten() {
                if self.markers.iter().any(|marker| token["content"] == *marker.text) {
                    token["special"] = true.into();
                }
            }
            parse(&file.to_string()).map(Box::new)
        })
    }

    /// The token that has this text.
    pub(super) fn token(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text)
    }

    /// The special token that has this text.
    pub(super) fn special(&self, text: &str) -> Option<u32> {
        let found = self.markers.iter().find(|marker| marker.is_special && marker.text == text);
        found.map(|marker| marker.id)
    }

    /// The first marker in a text.
    pub(super) fn first_marker(&self, text: &str) -> Option<u32> {
        let found = self.markers.iter().filter_map(|it| Some((text.find(&it.text)?, it)));
        found.min_by_key(|(at, it)| (*at, Reverse(it.text.len()))).map(|(_, marker)| marker.id)
    }

    /// With the special tokens.
    pub(super) fn spell(&self, tokens: &[u32]) -> Result<String> {
        if tokens.is_empty() { Ok(String::new()) } else { self.decode_skipping(tokens, false) }
    }

    /// A text from `spell`, less its special tokens.
    pub(super) fn without_specials(&self, text: String) -> String {
        let specials = self.markers.iter().filter(|marker| marker.is_special);
        specials.fold(
            text,
            |text, it| if text.contains(&it.text) { text.replace(&it.text, "") } else { text },
        )
    }

    /// Without the special tokens.
    pub(super) fn decode(&self, tokens: &[u32]) -> Result<String> {
        // One kind of decoder cannot take nothing.
        let is_special = |id: &u32| self.markers.iter().any(|it| it.is_special && it.id == *id);
        if tokens.iter().all(is_special) {
            return Ok(String::new());
        }
        self.decode_skipping(tokens, true)
    }

    fn decode_skipping(&self, tokens: &[u32], skips_specials: bool) -> Result<String> {
        let options = DecodeOptions::default().with_skip_special_tokens(skips_specials);
        self.inner.decode(tokens, &options).map_err(|cause| error!(VALUE, "decoding: {cause}"))
    }
}
