//! `packrt generate`.

use std::io::{self, BufRead, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use packrt::{Cancellation, Device, Error, ErrorKind, Module, Result};
use packrt_llm::{Finish, LanguageModel, Message, Prompt, Sampling, library_in};

use crate::invalid;

#[derive(clap::Args)]
#[command(after_help = "Settings that are not given are the model's own.")]
pub struct Options {
    /// A language model's folder, from packrt-compile or MLC-LLM
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// What to reply to. Without it, each line of the input is a turn of a conversation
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
    /// Above 1, it makes earlier tokens less likely to come again
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// Make the choices repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The conversation's system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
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
    if options.system.is_some() && !is_chat {
        return invalid("--system needs a chat template, and this model has none");
    }
    let mut chat = Vec::from_iter(options.system.iter().map(|text| Message::new("system", text)));
    let mut answer = |text: &str| {
        if !is_chat {
            return session.reply(Prompt::Text(text), out).map(|(_, finish)| finish);
        }
        let mut longer = [&chat[..], &[Message::new("user", text)]].concat();
        let (reply, finish) = session.reply(Prompt::Chat(&longer), out)?;
        longer.push(Message::new("assistant", reply));
        chat = longer;
        Ok(finish)
    };
    if let Some(prompt) = &options.prompt {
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
        let device = options.device.unwrap_or_else(|| module.usual_device());
        let model = LanguageModel::new(&module, &options.folder, device)?;

        let mut sampling = Sampling::default();
        sampling.max_tokens = options.max_tokens;
        sampling.temperature = options.temperature;
        sampling.top_p = options.top_p;
        sampling.top_k = options.top_k;
        sampling.repetition_penalty = options.repetition_penalty;
        sampling.seed = options.seed;
        sampling.stop.clone_from(&options.stop);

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
    fn reply(&self, prompt: Prompt<'_>, out: &mut impl Write) -> Result<(String, Option<Finish>)> {
        let (start, mut first, mut text) = (Instant::now(), None, String::new());
        let mut generation = self.model.generate(prompt, &self.sampling)?.with_logits(|_, _| {
            first.get_or_insert_with(|| start.elapsed().as_secs_f64());
            Ok(())
        });
        self.is_idle.store(false, SeqCst);
        let check = || if self.is_idle.load(SeqCst) { Err(stopped()) } else { Ok(()) };
        let outcome = Cancellation::polling(&check, || {
            generation.try_for_each(|piece| {
                let piece = piece?;
                text += &piece;
                if !self.options.json {
                    write!(out, "{piece}")?;
                }
                Ok(out.flush()?)
            })
        });
        outcome.or_else(
            |error| if error.kind() == ErrorKind::CANCELLED { Ok(()) } else { Err(error) },
        )?;

        let finish = generation.finish();
        if self.options.json {
            let mut record = serde_json::json!({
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
        Ok((text, finish.filter(|_| !was_interrupted)))
    }
}
