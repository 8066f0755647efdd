//! Which generations go into the next step, and which of them keep their pages.

use std::collections::BTreeMap;
use std::time::Duration;

use packrt::{Error, ErrorKind, Result, Tensor};

use super::network::{Network, PAGE_SIZE};
use super::pace::Pace;
use crate::state::State;

/// How many ended generations stay in the cache, for prompts that start as they did.
const REMEMBERED: usize = 4;

/// What a model holds now, and the work that it has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The pages of the KV cache that unfinished generations hold. A page has 16 tokens.
    pub pages: usize,
    /// How often the model has run.
    pub steps: u64,
    /// How many tokens have gone through it.
    pub computed_tokens: u64,
    /// How many tokens of prompts were found in the cache instead.
    pub reused_tokens: u64,
}

pub(super) enum Phase {
    /// It needs the logits after its last token.
    Pending,
    /// The logits, on the model's device.
    Ready(Tensor),
    /// Its caller is choosing the next token.
    Choosing,
    Ended,
}

pub(super) struct Request {
    pub(super) tokens: Vec<u32>,
    pub(super) phase: Phase,
    /// When it entered that phase.
    since: u64,
    /// Whether a thread is blocked on it.
    pub(super) is_awaited: bool,
    /// How many of its tokens are in the cache. `None` if it has no sequence there.
    cached: Option<usize>,
    /// Whether they are there with the positions of a long sequence.
    is_long: bool,
    /// Whether its reply has begun.
    has_reply: bool,
}

impl Request {
    fn done(&self) -> usize {
        self.cached.unwrap_or(0)
    }
}

pub(super) struct Batch {
    ids: Vec<i64>,
    pub(super) lengths: Vec<usize>,
    pub(super) tokens: Vec<u32>,
    pub(super) is_long: bool,
}

#[derive(Default)]
pub(super) struct Requests {
    all: BTreeMap<i64, Request>,
    clock: u64,
    usage: Usage,
    pace: Pace,
}

fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Requests {
    pub(super) fn add(&mut self, tokens: Vec<u32>) -> i64 {
        self.clock += 1;
        let (phase, since) = (Phase::Pending, self.clock);
        self.all.insert(
            since as i64,
            Request {
                tokens,
                phase,
                since,
                is_awaited: false,
                cached: None,
                is_long: false,
                has_reply: false,
            },
        );
        since as i64
    }

    pub(super) fn get(&mut self, id: i64) -> &mut Request {
        self.all.get_mut(&id).expect("a request stays until it has ended")
    }

    pub(super) fn extend(&mut self, id: i64, token: u32) {
        self.get(id).tokens.push(token);
        self.get(id).has_reply = true;
        self.pace.note_reply();
        self.enter(id, Phase::Pending);
    }

    pub(super) fn enter(&mut self, id: i64, phase: Phase) {
        self.clock += 1;
        self.get(id).since = self.clock;
        self.get(id).phase = phase;
    }

    /// Whether some caller is about to hand in its next token.
    pub(super) fn expects_more(&self) -> bool {
        self.all.values().any(|request| match request.phase {
            Phase::Ready(_) => request.is_awaited,
            Phase::Choosing => true,
            Phase::Pending | Phase::Ended => false,
        })
    }

    pub(super) fn usage(&self, network: &Network) -> Usage {
        let live = self.oldest_first(|request| !matches!(request.phase, Phase::Ended));
        Usage { pages: network.cache().pages_of(live.into_iter()), ..self.usage }
    }

    fn oldest_first(&self, is_wanted: impl Fn(&Request) -> bool) -> Vec<i64> {
        let wanted = self.all.iter().filter(|(_, request)| is_wanted(request));
        let mut ids: Vec<_> = wanted.map(|(id, _)| *id).collect();
        ids.sort_by_key(|id| self.all[id].since);
        ids
    }

    /// Opens a step in the cache. It always has `leader`, so every caller gets on.
    pub(super) fn begin(&mut self, leader: i64, network: &Network) -> Result<Batch> {
        let mut batch = self.gather(leader, network)?;
        loop {
            let outcome = network.cache().begin(&batch.ids, &batch.lengths, None);
            match outcome {
                Ok(()) => break,
                Err(full) if full.kind() == ErrorKind::OUT_OF_MEMORY => {
                    self.make_room(&mut batch, network, full)?
                }
                Err(other) => return Err(other),
            }
        }
        for (id, length) in batch.ids.iter().zip(&batch.lengths) {
            let request = &self.all[id];
            batch.tokens.extend(&request.tokens[request.done()..][..*length]);
        }
        Ok(batch)
    }

    fn gather(&mut self, leader: i64, network: &Network) -> Result<Batch> {
        let mut others = self.oldest_first(|request| matches!(request.phase, Phase::Pending));
        let is_long = network.is_long(self.all[&leader].tokens.len());
        others.retain(|id| *id != leader && network.is_long(self.all[id].tokens.len()) == is_long);
        let mut ids = Vec::new();
        for id in [leader].into_iter().chain(others) {
            if ids.len() == network.batch {
                break;
            }
            self.place(id, network)?;
            // It waits for a step if it can then take a prefix from one that is in this step.
            let own = &self.all[&id];
            let shares = |other: &i64| {
                common_prefix(&self.all[other].tokens, &own.tokens) > own.done() + PAGE_SIZE
            };
            if network.window.is_some()
                || own.tokens.len() <= own.done() + PAGE_SIZE
                || !ids.iter().any(shares)
            {
                ids.push(id);
            }
        }
        // Each gets one token, and prompts only as many more as do not hold up the replies.
        let is_replying = |it: &Request| it.has_reply && !matches!(it.phase, Phase::Ended);
        let is_read = |(id, it): (&i64, &Request)| {
            is_replying(it) && (it.tokens.len() <= it.done() + 1 || !ids.contains(id))
        };
        let allowance = self.pace.allowance().filter(|_| self.all.iter().any(is_read));
        let most =
            allowance.map_or(network.chunk, |tokens| tokens.max(2 * ids.len()).min(network.chunk));
        let mut spare = most - ids.len();
        let lengths = ids.iter().map(|id| {
            let more = (self.all[id].tokens.len() - self.all[id].done() - 1).min(spare);
            spare -= more;
            1 + more
        });
        Ok(Batch { lengths: lengths.collect(), ids, tokens: Vec::new(), is_long })
    }

    /// Gives a request a sequence, with the longest prefix of its tokens that the cache has.
    fn place(&mut self, id: i64, network: &Network) -> Result<()> {
        let is_long = network.is_long(self.all[&id].tokens.len());
        if std::mem::replace(&mut self.get(id).is_long, is_long) != is_long {
            self.evict(id, network);
        }
        let own = &self.all[&id];
        let (done, wanted) = (own.done(), &own.tokens[..own.tokens.len() - 1]);
        if done < wanted.len() && network.window.is_none() {
            let shared = |other: &Request| common_prefix(&other.tokens[..other.done()], wanted);
            let alike = self.all.iter().filter(|(_, other)| other.is_long == is_long);
            let best = alike.map(|(id, other)| (shared(other), *id)).max();
            if let Some((length, source)) = best.filter(|(length, _)| *length > done) {
                self.evict(id, network);
                // Whole pages are shared, so only the last part of one can lack room.
                for length in [length, length / PAGE_SIZE * PAGE_SIZE] {
                    if network.cache().fork(source, id, Some(length)).is_ok() {
                        self.usage.reused_tokens += length.saturating_sub(done) as u64;
                        self.get(id).cached = Some(length);
                        break;
                    }
                }
            }
        }
        if self.get(id).cached.is_none() {
            network.cache().add(id)?;
            self.get(id).cached = Some(0);
            if let Some((window, sink)) = network.window {
                let enabled = network.cache().enable_window(id, window, sink);
                enabled.inspect_err(|_| self.evict(id, network))?;
            }
        }
        Ok(())
    }

    /// Forgets an ended request, or else shrinks the step, or else has a request start again later.
    fn make_room(&mut self, batch: &mut Batch, network: &Network, full: Error) -> Result<()> {
        let ended = self
            .oldest_first(|other| matches!(other.phase, Phase::Ended) && other.cached.is_some());
        if let Some(id) = ended.first() {
            self.evict(*id, network);
        } else if batch.ids.len() > 1 {
            batch.ids.pop();
            batch.lengths.pop();
        } else {
            // The newest, so that callers who take turns do not each evict the next in line.
            let mut holders = self.all.iter().rev().filter(|(_, other)| other.cached.is_some());
            let (id, _) = holders.find(|(id, _)| **id != batch.ids[0]).ok_or(full)?;
            self.evict(*id, network);
        }
        Ok(())
    }

    fn evict(&mut self, id: i64, network: &Network) {
        if self.get(id).cached.take().is_some() {
            network.cache().remove(id).expect("it has a sequence");
        }
    }

    /// Closes a step, and hands out its logits. Without any, it is undone.
    pub(super) fn end(
        &mut self,
        batch: &Batch,
        logits: Option<Vec<Tensor>>,
        time: Duration,
        network: &Network,
    ) {
        network.cache().end();
        let members = batch.ids.iter().copied().zip(batch.lengths.iter().copied());
        let Some(logits) = logits else {
            for (id, length) in members {
                // What slid out of a window cannot be brought back.
                if network.window.is_some() || network.cache().pop(id, length).is_err() {
                    self.evict(id, network);
                }
            }
            return;
        };
        self.pace.note_step(batch.tokens.len(), batch.ids.len(), time);
        self.usage.steps += 1;
        self.usage.computed_tokens += batch.tokens.len() as u64;
        for ((id, length), logits) in members.zip(logits) {
            let request = self.get(id);
            request.cached = Some(request.done() + length);
            if request.done() == request.tokens.len() && matches!(request.phase, Phase::Pending) {
                self.enter(id, Phase::Ready(logits));
            }
        }
    }

    /// Removes the ended requests that are not worth remembering. No step may be open.
    pub(super) fn tidy(&mut self, network: &Network) {
        let mut kept: Vec<i64> = Vec::new();
        for id in
            self.oldest_first(|request| matches!(request.phase, Phase::Ended)).into_iter().rev()
        {
            let known = &self.all[&id].tokens[..self.all[&id].done()];
            let is_known = kept.iter().any(|newer| self.all[newer].tokens.starts_with(known));
            if known.is_empty() || is_known || kept.len() == REMEMBERED || network.window.is_some()
            {
                self.evict(id, network);
                self.all.remove(&id);
            } else {
                kept.push(id);
            }
        }
    }
}
