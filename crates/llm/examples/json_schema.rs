//! Makes a language model answer in JSON that fits a schema, with xgrammar's own library.
//!
//! ```sh
//! pip install --no-deps --target . xgrammar==0.2.9
//! cargo run -p packrt-llm --example json_schema -- xgrammar/libxgrammar_bindings.so FOLDER \
//!     '{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}' \
//!     'What is the capital of France?'
//! ```

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use packrt::{Class, Device, Instance, Module, Tensor, Value};
use packrt_llm::{Finish, LanguageModel, Message, Prompt, Sampling, library_in};
use serde_json::Value as Json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn class(name: &str) -> packrt::Result<Class> {
    Class::get(&format!("xgrammar.tvm_ffi_binding.{name}"))
}

/// Tells xgrammar the text of each token, and which ones end a reply. Also gives their number.
fn describe_tokenizer(folder: &Path) -> Result<(Instance, usize)> {
    let source = fs::read_to_string(folder.join("tokenizer.json"))?;
    let tokenizer: Json = serde_json::from_str(&source)?;
    let config: Json = serde_json::from_slice(&fs::read(folder.join("mlc-chat-config.json"))?)?;
    let size: usize = serde_json::from_value(config["vocab_size"].clone())?;
    let stops: Vec<u32> =
        serde_json::from_value(config["conv_template"]["stop_token_ids"].clone())?;

    // A token with no text is never allowed, which suits the special ones.
    let mut texts = vec![String::new(); size];
    for (text, id) in tokenizer["model"]["vocab"].as_object().ok_or("expected a BPE tokenizer")? {
        texts[serde_json::from_value::<usize>(id.clone())?].clone_from(text);
    }
    for added in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        texts[serde_json::from_value::<usize>(added["id"].clone())?].clear();
    }

    let info = class("TokenizerInfo")?;
    let found: String = info.method("_detect_metadata_from_hf")?.call((&source,))?;
    let found: Json = serde_json::from_str(&found)?;
    let (encoding, adds_space) =
        (found["vocab_type"].as_i64(), found["add_prefix_space"].as_bool());
    Ok((info.construct((texts, encoding, size, stops, adds_space))?, size))
}

fn main() -> Result<()> {
    let Ok([xgrammar, folder, schema, question]) =
        <[String; 4]>::try_from(Vec::from_iter(env::args().skip(1)))
    else {
        return Err("usage: json_schema XGRAMMAR_LIBRARY MODEL_FOLDER SCHEMA QUESTION".into());
    };
    // SAFETY: the user named both libraries. Only this thread uses xgrammar's objects.
    let (_xgrammar, library) =
        unsafe { (Module::load(xgrammar)?, Module::load(library_in(&folder)?)?) };
    let model = LanguageModel::new(&library, &folder, Device::CPU)?;

    let (tokenizer, size) = describe_tokenizer(folder.as_ref())?;
    let (threads, caches, cache_limit, is_lazy) = (1, false, -1, false);
    let compiler =
        class("GrammarCompiler")?.construct((&tokenizer, threads, caches, cache_limit, is_lazy))?;
    // One line, with strict types and the properties in order.
    let grammar: Value =
        compiler.call("compile_json_schema", (&schema, false, (), (), true, (), false))?;
    let matcher = class("GrammarMatcher")?.construct((&grammar, (), false, -1, ()))?;

    let mask = Tensor::zeros::<i32>([1, size.div_ceil(32)], Device::CPU)?;
    let follow_grammar = move |reply: &[u32], logits: &mut [f32]| {
        if let Some(last) = reply.last() {
            matcher.call::<bool>("accept_token", (last, false))?;
        }
        matcher.call::<bool>("fill_next_token_bitmask", (&mask, 0, false))?;
        let allowed = mask.to_vec::<i32>()?;
        for (token, logit) in logits.iter_mut().enumerate() {
            if allowed[token / 32] >> (token % 32) & 1 == 0 {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    };

    let chat = [Message::new("user", format!("{question} Answer in JSON."))];
    let mut reply =
        model.generate(Prompt::Chat(&chat), &Sampling::default())?.with_logits(follow_grammar);
    println!("{}", reply.by_ref().collect::<packrt::Result<String>>()?);
    match reply.finish() {
        Some(Finish::Length | Finish::Context) => {
            Err("the model ran out of room before the JSON ended".into())
        }
        _ => Ok(()),
    }
}
