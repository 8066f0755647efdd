//! The settings of a generation, and the choice of each token.

use std::collections::BTreeMap;

use packrt::{Result, Tensor};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::constraint::Constraint;
use super::folder::{Config, json};
use super::network::Network;
use crate::checks::{ensure, error};
use crate::probability::{COLDEST, draw_above, inverse, likeliest, penalize_repetition, softmax};

/// How tokens are chosen, and when to stop. `None` takes the model's own setting.
///
/// A model that does not sample by itself does so once it gets a temperature, a top-p, a top-k or a min-p.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to make. Without it, the model or its context ends the text.
    pub max_tokens: Option<usize>,
    /// Higher is more varied, and 0 always takes the likeliest token.
    pub temperature: Option<f64>,
    /// Chooses among the fewest tokens whose probabilities add up to this.
    pub top_p: Option<f64>,
    /// Chooses among this many of the likeliest tokens, or among all if it is 0.
    pub top_k: Option<usize>,
    /// Leaves out the tokens that are less likely than this share of the likeliest.
    pub min_p: Option<f64>,
    /// Above 1, it makes the tokens of the prompt and the reply less likely to come again.
    pub repetition_penalty: Option<f64>,
    /// Is taken from a token's logit for each time that the reply has it.
    pub frequency_penalty: Option<f64>,
    /// Is taken from a token's logit once the reply has it.
    pub presence_penalty: Option<f64>,
    /// Is added to these tokens' logits. Minus infinity rules a token out.
    pub logit_bias: BTreeMap<u32, f32>,
    /// The form that the reply must have.
    pub constraint: Option<Constraint>,
    /// Gives each token's log-probability, and those of this many of the likeliest.
    pub logprobs: Option<usize>,
    /// Makes the choices repeatable.
    pub seed: Option<u64>,
    /// The text ends before the first of these to appear.
    pub stop: Vec<String>,
}

impl Sampling {
    /// From a JSON object whose keys are the names of these fields. A constraint is given as
    /// `json_schema`, `regex` or `grammar`.
    ///
    /// # Errors
    /// [`INPUT`](packrt::ErrorKind::INPUT), for an unknown key or a value of another type.
    pub fn from_json(text: &str) -> Result<Self> {
        let parse = || {
            let mut fields: Map<String, Value> = json(text)?;
            for kind in ["json_schema", "regex", "grammar"] {
                let Some(form) = fields.remove(kind) else { continue };
                let form = form.as_str().map_or_else(|| form.to_string(), str::to_owned);
                let earlier = fields.insert("constraint".into(), serde_json::json!({kind: form}));
                ensure!(earlier.is_none(), INPUT, "expected one constraint, got several");
            }
            json(&Value::from(fields).to_string())
        };
        parse().map_err(|cause| error!(INPUT, "the settings: {}", cause.message()))
    }
}

pub(super) struct Sampler {
    temperature: f64,
    top_p: f64,
    top_k: usize,
    min_p: f64,
    penalty: f64,
    frequency_penalty: f32,
    presence_penalty: f32,
    bias: BTreeMap<u32, f32>,
    /// The tokens of the prompt and the reply, and how often the reply has each.
    seen: BTreeMap<u32, u32>,
    random: fastrand::Rng,
    /// The inverse temperature, once the device has needed it.
    scale: Option<Tensor>,
}

impl Sampler {
    pub(super) fn new(given: &Sampling, model: &Config, prompt: &[u32]) -> Result<Self> {
        let is_asked_to = given.top_k.is_some() || given.top_p.is_some() || given.min_p.is_some();
        let samples = is_asked_to || model.do_sample.unwrap_or(true);
        let usual = if samples { model.temperature.unwrap_or(1.0) } else { 0.0 };
        let temperature = given.temperature.unwrap_or(usual);
        let top_k = given.top_k.or(model.top_k.and_then(|k| k.try_into().ok()));
        // A thread's own generator would give each child of `fork` the same numbers.
        let seed = given.seed.map_or_else(getrandom::u64, Ok);
        let seed = seed.map_err(|cause| error!(RUNTIME, "getting a random seed: {cause}"))?;
        let top_p = given.top_p.or(model.top_p).unwrap_or(1.0);
        let penalty = given.repetition_penalty.or(model.repetition_penalty).unwrap_or(1.0);
        let is_usable = (0.0..f64::INFINITY).contains(&temperature);
        ensure!(is_usable, INPUT, "expected a temperature of 0 or more, got {temperature}");
        ensure!((0.0..=1.0).contains(&top_p), INPUT, "expected a top-p from 0 to 1, got {top_p}");
        let is_usable = penalty > 0.0 && penalty.is_finite();
        ensure!(is_usable, INPUT, "expected a repetition penalty above 0, got {penalty}");
        let min_p = given.min_p.or(model.min_p).unwrap_or(0.0);
        ensure!((0.0..=1.0).contains(&min_p), INPUT, "expected a min-p from 0 to 1, got {min_p}");
        let finite = |name, given: Option<f64>| {
            let penalty = given.unwrap_or(0.0) as f32;
            ensure!(penalty.is_finite(), INPUT, "expected a finite {name} penalty, got {penalty}");
            Ok(penalty)
        };
        for (token, bias) in &given.logit_bias {
            let count = model.vocab_size;
            ensure!(
                (*token as usize) < count && *bias < f32::INFINITY,
                INPUT,
                "expected a logit bias below infinity for a token below {count}, got {bias} for {token}"
            );
        }
        Ok(Self {
            min_p,
            frequency_penalty: finite("frequency", given.frequency_penalty)?,
            presence_penalty: finite("presence", given.presence_penalty)?,
            bias: given.logit_bias.clone(),
            temperature,
            top_p,
            top_k: top_k.filter(|k| *k > 0).unwrap_or(usize::MAX),
            penalty,
            seen: prompt.iter().map(|token| (*token, 0)).collect(),
            random: fastrand::Rng::with_seed(seed),
            scale: None,
        })
    }

    /// `adjust` may change the logits first, after the penalties and the bias.
    pub(super) fn choose(
        &mut self,
        logits: &Tensor,
        network: &Network,
        adjust: Option<impl FnOnce(&mut [f32]) -> Result<()>>,
    ) -> Result<u32> {
        // Both ways of choosing use the one number, so they agree on every later token too.
        let uniform = (self.temperature >= COLDEST).then(|| self.random.f64());
        let is_as_computed = adjust.is_none()
            && (self.penalty, self.min_p, self.frequency_penalty, self.presence_penalty)
                == (1.0, 0.0, 0.0, 0.0)
            && self.bias.is_empty();
        let settled = (is_as_computed && network.can_summarize(logits))
            .then(|| self.choose_from_summary(logits, network, uniform));
        let token = match settled.transpose()?.flatten() {
            Some(token) => token,
            None => {
                let mut logits = logits.to_vec()?;
                self.penalize(&mut logits);
                adjust.map_or(Ok(()), |adjust| adjust(&mut logits))?;
                self.choose_from_all(&mut logits, uniform)
                    .map_err(|cause| cause.context("generate"))?
            }
        };
        *self.seen.entry(token as u32).or_default() += 1;
        Ok(token as u32)
    }

    fn choose_from_summary(
        &mut self,
        logits: &Tensor,
        network: &Network,
        uniform: Option<f64>,
    ) -> Result<Option<usize>> {
        let scale = match &self.scale {
            Some(scale) => scale,
            None => {
                let scale = if uniform.is_some() { inverse(self.temperature) } else { 1.0 };
                self.scale.insert(Tensor::from_slice(&[scale], [1])?.copy_to(network.device)?)
            }
        };
        Ok(network.summarize(logits, scale)?.and_then(|candidates| match uniform {
            Some(uniform) => candidates.draw(self.temperature, self.top_k, self.top_p, uniform),
            None => Some(candidates.likeliest()),
        }))
    }

    fn penalize(&self, logits: &mut [f32]) {
        for (token, bias) in &self.bias {
            logits.get_mut(*token as usize).into_iter().for_each(|logit| *logit += bias);
        }
        for (token, count) in &self.seen {
            if let Some(logit) = logits.get_mut(*token as usize) {
                penalize_repetition(logit, self.penalty as f32);
                *logit -= *count as f32 * self.frequency_penalty
                    + f32::from(*count > 0) * self.presence_penalty;
            }
        }
    }

    fn choose_from_all(&self, logits: &mut [f32], uniform: Option<f64>) -> Result<usize> {
        let Some(uniform) = uniform else { return likeliest(logits) };
        softmax(logits, self.temperature)?;
        let best = if self.min_p > 0.0 { logits.iter().copied().fold(0.0, f32::max) } else { 0.0 };
        draw_above(logits, self.top_k, self.top_p, best * self.min_p as f32, uniform)
    }
}
