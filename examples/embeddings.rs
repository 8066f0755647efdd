//! Ranks sentences by their likeness to the first, on threads that share one MiniLM.
//!
//! `tools/export/real-models DIR minilm` compiles the model. Then:
//! `cargo run --release --example embeddings -- DIR [QUERY SENTENCE...]`

use std::collections::HashMap;
use std::path::PathBuf;
use std::thread;

use packrt::{Device, Model, Module, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SENTENCES: [&str; 5] = [
    "A cat is sleeping on the sofa.",
    "Quarterly taxes are due in April.",
    "The kitten naps on a couch.",
    "Rust programs call compiled kernels.",
    "A dog is running in the garden.",
];
/// The model's positions end at 512.
const MOST_TOKENS: usize = 256;

/// BERT's WordPiece, without its stripping of accents.
fn tokenize(vocabulary: &HashMap<String, i64>, sentence: &str) -> Vec<i64> {
    let spaced =
        |letter: char| if letter.is_alphanumeric() { letter.into() } else { format!(" {letter} ") };
    let text: String = sentence.to_lowercase().chars().map(spaced).collect();
    let pieces = |word: &str| {
        let (mut start, mut ids) = (0, Vec::new());
        while start < word.len() {
            let mark = if start == 0 { "" } else { "##" };
            let known =
                |end| Some((end, *vocabulary.get(&format!("{mark}{}", word.get(start..end)?))?));
            let Some((end, id)) = (start + 1..=word.len()).rev().find_map(known) else {
                return vec![vocabulary["[UNK]"]];
            };
            ids.push(id);
            start = end;
        }
        ids
    };
    let words = text.split_whitespace().flat_map(pieces).take(MOST_TOKENS);
    [vocabulary["[CLS]"]].into_iter().chain(words).chain([vocabulary["[SEP]"]]).collect()
}

/// The mean of the tokens' vectors, scaled to length one.
fn embed(model: &Model, ids: &[i64]) -> Result<Vec<f32>> {
    let row = |values: &[i64]| Tensor::from_slice(values, [1, ids.len()]);
    let (mask, segments) = (row(&vec![1; ids.len()])?, row(&vec![0; ids.len()])?);
    let hidden: Tensor = model.call("main", (row(ids)?, mask, segments))?;
    let (width, hidden) = (hidden.shape()[2], hidden.read::<f32>()?);
    let sum: Vec<f32> = (0..width).map(|at| hidden[at..].iter().step_by(width).sum()).collect();
    let length = dot(&sum, &sum).sqrt();
    Ok(sum.iter().map(|part| part / length).collect())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let folder = PathBuf::from(args.next().ok_or("usage: embeddings DIR [QUERY SENTENCE...]")?);
    let given: Vec<_> = args.collect();
    let sentences = if given.is_empty() { SENTENCES.map(String::from).into() } else { given };
    let mut tokenizer: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("tokenizer.json"))?)?;
    let vocabulary = serde_json::from_value(tokenizer["model"]["vocab"].take())?;

    // SAFETY: we compiled this library.
    let model = Model::new(&unsafe { Module::load(folder.join("minilm.so"))? }, Device::CPU)?;
    let embeddings = thread::scope(|scope| {
        let (model, vocabulary) = (&model, &vocabulary);
        let start = |sentence| scope.spawn(move || embed(model, &tokenize(vocabulary, sentence)));
        let threads: Vec<_> = sentences.iter().map(String::as_str).map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;

    let mut ranked: Vec<_> =
        embeddings.iter().map(|other| dot(&embeddings[0], other)).zip(&sentences).skip(1).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("{}", sentences[0]);
    ranked.iter().for_each(|(likeness, sentence)| println!("{likeness:6.3}  {sentence}"));
    Ok(())
}
