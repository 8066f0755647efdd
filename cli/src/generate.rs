//! `packrt generate`.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use packrt::{Cancellation, Device, Error, ErrorKind, Module, Result};
use packrt_llm::{
    Chat, Constraint, Files, Finish, LanguageModel, Message, Prompt, Sampling, library_in,
};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::invalid;

#[derive(clap::Args)]
#[command(after_help = "Settings that are not given are the model's own.")]
pub struct Options {
    /// A language model's folder, from packrt-compile or MLC-LLM
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// What to reply to, or - for all of the input. Without it, each line of the input is a turn of a conversation
    #[arg(value_name = "PROMPT", allow_negative_numbers = true)]
    prompt: Option<String>,
    /// The most tokens in a reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Higher is more varied, and 0 always takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Choose among the fewest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Choose among the K likeliest tokens, or among all if K is 0
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Leave out tokens that are less likely than this share of the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f64>,
    /// Above 1, it makes earlier tokens less likely to come again
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// Take this from a token's logit for each time that the reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// Take this from a token's logit once the reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// Add X to the logit of the token with this id; may be repeated
    #[arg(long, value_name = "ID=X", value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Reply in JSON that fits this schema, or the one in this file
    #[arg(long, value_name = "JSON", group = "constraint")]
    json_schema: Option<String>,
    /// Reply with a match of this regular expression
    #[arg(long, value_name = "REGEX", group = "constraint", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Reply in this file's Lark grammar
    #[arg(long, value_name = "FILE", group = "constraint")]
    grammar: Option<PathBuf>,
    /// Offer the tools in this JSON list, or in this file
    #[arg(long, value_name = "JSON", conflicts_with = "raw")]
    tools: Option<String>,
    /// Start from the messages in this JSON list, or in this file, and give one reply
    #[arg(long, value_name = "JSON", conflicts_with = "raw")]
    messages: Option<String>,
    /// Go on with the last of those messages, which is the assistant's
    #[arg(long = "continue", requires = "messages", conflicts_with = "prompt")]
    continues: bool,
    /// Give the chat template the variables in this JSON object, or in this file
    #[arg(long, value_name = "JSON", conflicts_with = "raw")]
    variables: Option<String>,
    /// With --json, give each token's log-probability, and those of the N likeliest
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
    /// The most tokens in the KV cache
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// Make the choices repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The conversation's system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Print each reply as one line of JSON, with its tokens and times
    #[arg(long)]
    json: bool,
    /// The device: cpu, or a kind and a number such as opencl:0 [default: the one compiled for]
    #[arg(long, value_name = "DEVICE")]
    device: Option<Device>,
    /// The compiled library, if it is not the only one in DIR
    #[arg(long, value_name = "LIB")]
    library: Option<PathBuf>,
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parse =
        |(token, bias): (&str, &str)| token.trim().parse().ok().zip(bias.trim().parse().ok());
    text.split_once('=').and_then(parse).ok_or("expected a token's id, `=` and a number")
}

fn text_in(source: io::Result<impl Read>) -> Result<String> {
    let mut bytes = Vec::new();
    source?.read_to_end(&mut bytes)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into()),
        _ => invalid("expected text in UTF-8, got other bytes"),
    }
}

fn read(path: &Path) -> Result<String> {
    text_in(File::open(path)).map_err(|cause| cause.context(path.display()))
}

fn json_or_file(given: &str) -> Result<String> {
    let given = given.trim_start_matches('\u{feff}');
    if given.trim_start().starts_with(['{', '[']) { Ok(given.into()) } else { read(given.as_ref()) }
}

impl Options {
    fn chat(&self) -> Result<Chat> {
        let [tools, variables, messages] =
            [(&self.tools, "[]"), (&self.variables, "{}"), (&self.messages, "[]")]
                .map(|(given, usual)| json_or_file(given.as_deref().unwrap_or(usual)));
        let system = Vec::from_iter(self.system.iter().map(|text| Message::new("system", text)));
        let mut chat = Chat::new(system).with_tools(&tools?)?.with_variables(&variables?)?;
        let messages: Vec<Box<RawValue>> = serde_json::from_str(&messages?)
            .or_else(|cause| invalid(format!("--messages: expected a JSON list: {cause}")))?;
        for message in messages {
            chat.messages.push(Message::from_json(message.get())?);
        }
        chat.continues = self.continues;
        Ok(chat)
    }

    fn sampling(&self) -> Result<Sampling> {
        let mut sampling = Sampling::default();
        (sampling.max_tokens, sampling.seed) = (self.max_tokens, self.seed);
        (sampling.temperature, sampling.top_k) = (self.temperature, self.top_k);
        (sampling.top_p, sampling.min_p) = (self.top_p, self.min_p);
        sampling.repetition_penalty = self.repetition_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.logit_bias.extend(self.logit_bias.iter().copied());
        (sampling.stop, sampling.logprobs) = (self.stop.clone(), self.logprobs);
        let schema = self.json_schema.as_deref().map(json_or_file).transpose()?;
        let grammar = self.grammar.as_deref().map(read).transpose()?;
        sampling.constraint = (schema.map(Constraint::JsonSchema))
            .or(self.regex.clone().map(Constraint::Regex))
            .or(grammar.map(Constraint::Grammar));
        Ok(sampling)
    }
}

struct Session<'a> {
    options: &'a Options,
    model: LanguageModel,
    sampling: Sampling,
    /// While it is set, Ctrl-C ends the process. Otherwise Ctrl-C sets it, which ends the reply.
    is_idle: Arc<AtomicBool>,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let session = Session::open(options)?;
    let is_chat = session.model.has_chat_template() && !options.raw;
    let mut chat = options.chat()?;
    if chat != Chat::default().with_variables("{}")? && !is_chat {
        return invalid(
            "--system, --messages, --tools and --variables need a chat template, and this model has none",
        );
    }
    if options.messages.is_some() && options.prompt.is_none() {
        return session.reply(Prompt::Conversation(&chat), out)?.1.map(drop).ok_or_else(stopped);
    }
    let mut answer = |text: &str| {
        if !is_chat {
            return session.reply(Prompt::Text(text), out).map(|(_, finish)| finish);
        }
        let mut longer = chat.clone();
        longer.messages.push(Message::new("user", text));
        let (reply, finish) = session.reply(Prompt::Conversation(&longer), out)?;
        longer.messages.push(reply);
        chat = longer;
        Ok(finish)
    };
    if let Some(prompt) = &options.prompt {
        let prompt = match &**prompt {
            "-" => &text_in(Ok(io::stdin())).map_err(|cause| cause.context("reading the input"))?,
            _ => prompt,
        };
        return answer(prompt)?.map(drop).ok_or_else(stopped);
    }

    let (is_typed, mut lines) = (io::stdin().is_terminal(), io::stdin().lock().lines());
    loop {
        if is_typed {
            write!(io::stderr(), "> ")?;
        }
        let Some(line) = lines.next() else { return Ok(()) };
        let line = line.map_err(|cause| Error::from(cause).context("reading the input"))?;
        let line = line.trim_start_matches('\u{feff}');
        if line.trim().is_empty() {
            continue;
        }
        match answer(line) {
            Ok(None) if !is_typed => return Err(stopped()),
            Err(error) if is_typed && error.kind() == ErrorKind::INPUT => {
                writeln!(io::stderr(), "packrt: {error}")?;
            }
            outcome => drop(outcome?),
        }
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::CANCELLED, "Ctrl-C")
}

impl<'a> Session<'a> {
    fn open(options: &'a Options) -> Result<Self> {
        let library = options.library.clone().map_or_else(|| library_in(&options.folder), Ok)?;
        // SAFETY: the user named this library or its folder, and the help says that it is trusted.
        let module = unsafe { Module::load(library) }?;
        let (sampling, mut opening) = (options.sampling()?, packrt_llm::Options::default());
        (opening.device, opening.cache_tokens) = (options.device, options.cache_tokens);
        let model = LanguageModel::with_options(&module, Files::Folder(&options.folder), &opening)?;

        let is_idle = Arc::new(AtomicBool::new(true));
        let flag = is_idle.clone();
        let on_ctrl_c = move || {
            if flag.swap(true, SeqCst) {
                std::process::exit(130);
            }
        };
        ctrlc::set_handler(on_ctrl_c).map_err(io::Error::other)?;
        Ok(Self { options, model, sampling, is_idle })
    }

    /// Prints a reply. Also gives it, and why it ended unless Ctrl-C did that.
    fn reply(&self, prompt: Prompt<'_>, out: &mut impl Write) -> Result<(Message, Option<Finish>)> {
        let (start, mut first, mut text) = (Instant::now(), None, String::new());
        let mut generation = self.model.generate(prompt, &self.sampling)?.with_logits(|_, _| {
            first.get_or_insert_with(|| start.elapsed().as_secs_f64());
            Ok(())
        });
        if let dropped @ 1.. = generation.dropped_messages() {
            writeln!(
                io::stderr(),
                "packrt: the context is full, so the oldest {dropped} messages are left out"
            )?;
        }
        let mut logprobs = Vec::new();
        self.is_idle.store(false, SeqCst);
        let check = || if self.is_idle.load(SeqCst) { Err(stopped()) } else { Ok(()) };
        let outcome = Cancellation::polling(&check, || {
            generation.pieces().try_for_each(|piece| {
                let piece = piece?;
                text += &piece.text;
                logprobs.extend(
                    piece.logprobs.iter().map(|it| json!({"chosen": it.chosen, "top": it.top})),
                );
                if !self.options.json {
                    write!(out, "{}", piece.text)?;
                }
                Ok(out.flush()?)
            })
        });
        outcome.or_else(
            |error| if error.kind() == ErrorKind::CANCELLED { Ok(()) } else { Err(error) },
        )?;

        let (finish, message) = (generation.finish(), generation.message());
        if self.options.json {
            let mut record = json!({
                "message": serde_json::from_str::<Value>(&message.to_json()).ok(),
                "dropped_messages": generation.dropped_messages(),
                "logprobs": self.options.logprobs.map(|_| logprobs),
                "text": text,
                "tokens": generation.tokens(),
                "prompt_tokens": generation.prompt_tokens(),
                "finish": finish.map_or("interrupted", Finish::name),
                "seconds": start.elapsed().as_secs_f64(),
            });
            drop(generation);
            record["seconds_to_first_token"] = first.into();
            write!(out, "{record}")?;
        }
        writeln!(out)?;
        if finish == Some(Finish::Context) {
            let context = self.model.context_length();
            writeln!(
                io::stderr(),
                "packrt: the reply ends because the context of {context} is full"
            )?;
        }
        let was_interrupted = self.is_idle.swap(true, SeqCst);
        Ok((message, finish.filter(|_| !was_interrupted)))
    }
}
