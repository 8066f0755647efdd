//! What a chat program asks of a model, beyond its tokens. The compiler's tests compare it with Transformers.
#![cfg(any(all(target_os = "linux", target_arch = "x86_64"), wine))]

use std::fs;
use std::path::Path;

use futures_executor::{block_on, block_on_stream};
use packrt::{ErrorKind, Module, Result};
use packrt_llm::{
    Chat, Constraint, Files, Finish, LanguageModel, Message, Options, Prompt, Sampling,
};
use serde_json::{Value, json};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/llm/chat");
const TEXT: Prompt<'_> = Prompt::Text("the cat");

/// From memory, with `more` added to its template.
fn open_with(more: &str, cache_tokens: Option<usize>) -> LanguageModel {
    let read =
        |it: fs::DirEntry| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap());
    let mut owned = Vec::from_iter(fs::read_dir(FOLDER).unwrap().flatten().map(read));
    owned.iter_mut().find(|(name, _)| name.ends_with(".jinja")).unwrap().1.extend(more.bytes());
    let files = Vec::from_iter(owned.iter().map(|(name, bytes)| (&**name, &**bytes)));
    // SAFETY: it is the project's own fixture.
    let library = unsafe { Module::load(Path::new(FOLDER).join("model.so")) }.unwrap();
    let mut options = Options::default();
    options.cache_tokens = cache_tokens;
    LanguageModel::with_options(&library, Files::InMemory(&files), &options).unwrap()
}

fn open() -> LanguageModel {
    open_with("", None)
}

fn settings(json: Value) -> Sampling {
    Sampling::from_json(&json.to_string()).unwrap()
}

fn reply(model: &LanguageModel, json: Value) -> Result<String> {
    model.generate(TEXT, &settings(json))?.collect()
}

#[test]
fn a_reply_keeps_to_its_constraint() -> Result<()> {
    let model = open();
    let schema = json!({"type": "object", "required": ["ok", "size"], "additionalProperties": false,
        "properties": {"ok": {"type": "boolean"}, "size": {"type": "integer", "minimum": 10, "maximum": 99}}});
    for seed in 0..8 {
        let text = reply(&model, json!({"json_schema": schema, "seed": seed, "temperature": 2}))?;
        let found: Value = serde_json::from_str(&text).unwrap();
        assert!(found["ok"].is_boolean() && (10..100).contains(&found["size"].as_i64().unwrap()));
        let text =
            reply(&model, json!({"regex": "(日本|été)[0-9]{2}", "seed": seed, "temperature": 2}))?;
        let digits = text.trim_start_matches("日本").trim_start_matches("été");
        assert!(digits.len() == 2 && digits != text && digits.parse::<u8>().is_ok(), "{text}");
    }
    let named = json!({"name": "answer", "strict": true, "schema": {"enum": ["ab"]}});
    for wrapped in [json!({"type": "json_schema", "json_schema": named}), named] {
        assert_eq!(reply(&model, json!({"json_schema": wrapped}))?, "\"ab\"");
    }
    assert_eq!(reply(&model, json!({"grammar": "\u{feff}start: \"ab\""}))?, "ab");
    let mut sampling = Sampling::default();
    sampling.constraint = Some(Constraint::Grammar(r#"start: "(" ("yes" | "no") ")""#.into()));
    let mut generation = model.generate(TEXT, &sampling)?;
    assert!(["(yes)", "(no)"].contains(&&*generation.by_ref().collect::<Result<String>>()?));
    assert_eq!(generation.finish(), Some(Finish::End));
    // The end token may come only once the text is whole.
    assert_eq!(reply(&model, json!({"regex": "a{3,}", "logit_bias": {"1": 99}}))?, "aaa");
    for bad in [
        json!({"regex": "("}),
        json!({"json_schema": {"type": "cat"}}),
        json!({"grammar": "start: x"}),
    ] {
        let error = reply(&model, bad).unwrap_err();
        assert!(
            error.kind() == ErrorKind::INPUT && error.message().contains("constraint"),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn tool_calls_are_parsed_in_each_familys_form() -> Result<()> {
    let model = open_with("{{ tools | length if tools }}", None);
    let tools = r#"[{"type": "function", "function": {"name": "f"}}, {"name": "g"}]"#;
    let chat = Chat::new([Message::new("user", "Go.")]).with_tools(tools)?;
    let call = r#"{"name": "f", "arguments": {"b": "</tool_call>", "a": [1]}}"#;
    let arguments = r#"{"b":"</tool_call>","a":[1]}"#;
    for (form, count, content) in [
        ("Sure.\n<tool_call>\nCALL\n</tool_call>\n<tool_call>CALL</tool_call>", 2, "Sure."),
        ("<tool_call>[CALL, CALL]</tool_call>", 2, ""),
        ("[TOOL_CALLS] [CALL]", 1, ""),
        ("[TOOL_CALLS]f[ARGS]ARGUMENTS", 1, ""),
        ("<|tool_call|>[CALL]<|/tool_call|>", 1, ""),
        (r#"<|python_tag|>{"name": "f", "parameters": ARGUMENTS}"#, 1, ""),
        (r#"{"name": "f", "parameters": ARGUMENTS}; CALL"#, 2, ""),
        (r#"{"name": "h", "parameters": {}}"#, 0, ""),
        (r#"<tool_call>{"name": "f", "arguments": {"#, 0, ""),
        ("<think><tool_call>CALL</tool_call></think>No.", 0, ""),
    ] {
        let text = form
            .replace("[TOOL_CALLS]", "\0")
            .replace("CALL", call)
            .replace("ARGUMENTS", arguments);
        let text = text.replace('\0', "[TOOL_CALLS]");
        let sampling = settings(json!({"grammar": format!("start: {}", json!(text))}));
        let mut generation = model.generate(Prompt::Conversation(&chat), &sampling)?;
        assert_eq!(generation.by_ref().collect::<Result<String>>()?, text);
        let (calls, message) = (generation.tool_calls(), generation.message());
        assert_eq!(
            (calls.len(), &*message.content),
            (count, if count > 0 { content } else { &text })
        );
        assert!(
            calls.iter().all(|it| (&*it.name, &*it.arguments, it.id.len()) == ("f", arguments, 9))
        );
        assert_eq!(message.to_json().matches(arguments).count(), count, "{form}");
    }
    let refused = open().encode(Prompt::Conversation(&chat)).unwrap_err();
    assert!(refused.message().contains("no place for `tools`"));
    Ok(())
}

#[test]
fn a_long_chat_loses_its_oldest_turns() -> Result<()> {
    let model = open_with("", Some(128));
    let turn = |n| [Message::new("user", format!("q{n}")), Message::new("assistant", "a")];
    let mut chat = vec![Message::new("system", "Be brief.")];
    chat.extend((0..50).flat_map(turn).chain([Message::new("user", "last")]));
    let generation = model.generate(Prompt::Chat(&chat), &Sampling::default())?;
    let rest =
        |dropped: usize| model.encode(Prompt::Chat(&[&chat[..1], &chat[1 + dropped..]].concat()));
    let dropped = generation.dropped_messages();
    assert_eq!((generation.prompt_tokens(), dropped % 2), (&rest(dropped)?[..], 0));
    assert!((rest(dropped)?.len() + 1..rest(dropped - 2)?.len() + 1).contains(&(128 - 32 + 1)));

    chat.push(Message::new("user", "x".repeat(200)));
    let error = model.generate(Prompt::Chat(&chat), &Sampling::default()).unwrap_err();
    assert!(error.message().contains("the context holds 128"), "{error}");
    Ok(())
}

#[test]
fn a_stream_gives_the_same_pieces_with_all_the_tokens() -> Result<()> {
    let (model, sampling) =
        (open(), settings(json!({"max_tokens": 40, "temperature": 0, "logprobs": 2})));
    let mut generation = model.generate(TEXT, &sampling)?;
    let pieces = generation.pieces().collect::<Result<Vec<_>>>()?;
    assert_eq!(Vec::from_iter(pieces.iter().flat_map(|it| it.tokens.clone())), generation.tokens());
    assert!(
        pieces
            .iter()
            .all(|it| it.logprobs.len() == it.tokens.len()
                && it.logprobs[0].top[0].0 == it.tokens[0])
    );

    let mut stream = model.generate(TEXT, &sampling)?.into_stream()?;
    let first = block_on(stream.next_piece());
    let streamed = first.into_iter().chain(block_on_stream(&mut stream)).map(|it| Ok(it?.text));
    assert_eq!(
        streamed.collect::<Result<Vec<_>>>()?,
        Vec::from_iter(pieces.into_iter().map(|it| it.text))
    );
    assert_eq!(stream.ended().unwrap().finish(), generation.finish());
    Ok(())
}

#[test]
fn dropping_a_stream_stops_its_generation() -> Result<()> {
    let (model, (sender, has_started)) = (open(), std::sync::mpsc::channel());
    let waiting = model.generate(TEXT, &Sampling::default())?.with_logits(move |_, _| {
        sender.send(()).unwrap();
        loop {
            packrt::Cancellation::check()?;
        }
    });
    let stream = waiting.into_stream()?;
    has_started.recv().unwrap();
    drop(stream);
    assert!(has_started.recv().is_err() && model.usage().pages == 0);
    Ok(())
}

#[test]
fn a_prompt_goes_in_chunks_only_beside_a_reply() -> Result<()> {
    let steps = |has_neighbour: bool| -> Result<_> {
        let (model, sampling) =
            (open(), settings(json!({"temperature": 0, "logit_bias": {"1": -99}})));
        let mut neighbour = model.generate(TEXT, &sampling)?;
        neighbour.by_ref().take(if has_neighbour { 1 } else { 0 }).count();
        let (before, prompt) = (model.usage().steps, Vec::from_iter(2..240));
        let piece = model
            .generate(
                Prompt::Tokens(&prompt),
                &settings(json!({"max_tokens": 1, "temperature": 0})),
            )?
            .pieces()
            .next();
        Ok((model.usage().steps - before, piece.unwrap()?.tokens))
    };
    let (alone, beside) = (steps(false)?, steps(true)?);
    assert!(alone.0 == 1 && beside.0 > 2 && alone.1 == beside.1, "{alone:?} and {beside:?}");
    Ok(())
}
