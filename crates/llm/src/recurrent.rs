//! The state of recurrent models, with a short history to roll back to.

use std::collections::BTreeMap;
use std::sync::Mutex;

use packrt::{Function, NativeType, Result, Tensor};

use crate::checks::{batch_size, ensure, error, expect_new, find, no_step};
use crate::indices::upload_list;
use crate::state::State;

const MOST_LAYERS: usize = 1 << 16;

pub(crate) struct RecurrentState(pub(crate) Mutex<Recurrent>);

impl NativeType for RecurrentState {
    const TYPE_KEY: &'static str = "relax.vm.RNNStateImp";
}

/// One of the tensors that each layer keeps for each sequence.
struct Part {
    initial: Tensor,
    get: Function,
    set: Function,
    /// For each layer, (slot, ring of history, ...).
    layers: Vec<Tensor>,
}

#[derive(Clone, Copy)]
struct Sequence {
    slot: usize,
    length: usize,
    /// Its place in the ring.
    now: usize,
    /// How many tokens can be undone.
    history: usize,
}

struct Step {
    members: Vec<(i64, usize)>,
    slots: Tensor,
    places: Tensor,
}

pub(crate) struct Recurrent {
    parts: Vec<Part>,
    slots: usize,
    ring: usize,
    sequences: BTreeMap<i64, Sequence>,
    step: Option<Step>,
}

impl Recurrent {
    pub(crate) fn new(
        [layers, slots, ring]: [usize; 3],
        getters: Vec<Function>,
        setters: Vec<Function>,
        initial: Vec<Tensor>,
    ) -> Result<Self> {
        let sizes = [layers, slots, ring, initial.len()];
        ensure!(
            !sizes.contains(&0) && layers <= MOST_LAYERS,
            VALUE,
            "expected 1 to {MOST_LAYERS} layers, and some sequences, history and states, got {sizes:?}"
        );
        let (states, counts) = (initial.len(), [getters.len(), setters.len()]);
        ensure!(
            counts == [states; 2],
            VALUE,
            "expected {states} getters and setters, got {counts:?}"
        );
        let device = initial[0].device();
        let parts = initial.into_iter().zip(getters).zip(setters).map(|((initial, get), set)| {
            let shape = [&[slots, ring], initial.shape()].concat();
            let layers = (0..layers).map(|_| Tensor::empty(&shape, initial.dtype(), device));
            Ok(Part { layers: layers.collect::<Result<_>>()?, initial, get, set })
        });
        let parts = parts.collect::<Result<_>>()?;
        Ok(Self { parts, slots, ring, sequences: BTreeMap::new(), step: None })
    }

    pub(crate) fn get(&self, layer: usize, part: usize, out: &Tensor) -> Result<()> {
        let ((part, stored), step) = (self.part(layer, part)?, self.step()?);
        part.get.run((stored, &step.slots, &step.places, out))
    }

    pub(crate) fn set(&self, layer: usize, part: usize, new: &Tensor) -> Result<()> {
        let ((part, stored), step) = (self.part(layer, part)?, self.step()?);
        part.set.run((stored, &step.slots, &step.places, new))
    }

    pub(crate) fn read(&self, layer: usize, part: usize, id: i64) -> Result<Tensor> {
        let ((_, stored), sequence) = (self.part(layer, part)?, find(&self.sequences, id)?);
        cell(stored, sequence)?.copy_to(stored.device())
    }

    fn step(&self) -> Result<&Step> {
        self.step.as_ref().ok_or_else(no_step)
    }

    fn part(&self, layer: usize, number: usize) -> Result<(&Part, &Tensor)> {
        let (layers, parts) = (self.parts[0].layers.len(), self.parts.len());
        let found = self.parts.get(number).and_then(|part| Some((part, part.layers.get(layer)?)));
        found.ok_or_else(|| {
            error!(
                INDEX,
                "expected one of {layers} layers and {parts} states, got {layer} and {number}"
            )
        })
    }

    fn free_slot(&self) -> Result<usize> {
        let mut taken: Vec<_> = self.sequences.values().map(|sequence| sequence.slot).collect();
        taken.sort_unstable();
        let free = (0..self.slots).find(|slot| taken.get(*slot) != Some(slot));
        free.ok_or_else(|| error!(OUT_OF_MEMORY, "all {} sequence slots are taken", self.slots))
    }

    fn undo(&self, sequence: &Sequence, count: usize) -> Result<Sequence> {
        let Sequence { slot, length, now, history } = *sequence;
        ensure!(count <= history, VALUE, "only {history} tokens can be undone, got {count}");
        let now = (now + self.ring - count) % self.ring;
        Ok(Sequence { slot, length: length - count, now, history: history - count })
    }
}

fn cell(stored: &Tensor, Sequence { slot, now, .. }: &Sequence) -> Result<Tensor> {
    stored.slice(0, *slot..=*slot)?.slice(1, *now..=*now)?.reshape(&stored.shape()[2..])
}

impl State for Recurrent {
    fn clear(&mut self) {
        self.sequences.clear();
        self.step = None;
    }

    fn add(&mut self, id: i64) -> Result<()> {
        expect_new(&self.sequences, id)?;
        let sequence = Sequence { slot: self.free_slot()?, length: 0, now: 0, history: 0 };
        for part in &self.parts {
            part.layers
                .iter()
                .try_for_each(|all| cell(all, &sequence)?.copy_from(&part.initial))?;
        }
        self.sequences.insert(id, sequence);
        Ok(())
    }

    fn remove(&mut self, id: i64) -> Result<()> {
        find(&self.sequences, id)?;
        self.sequences.remove(&id);
        self.step = None;
        Ok(())
    }

    fn fork(&mut self, id: i64, child_id: i64, at: Option<usize>) -> Result<()> {
        expect_new(&self.sequences, child_id)?;
        let parent = find(&self.sequences, id)?;
        let (length, at) = (parent.length, at.unwrap_or(parent.length));
        ensure!(at <= length, VALUE, "expected a position up to the length {length}, got {at}");
        let child = Sequence { slot: self.free_slot()?, ..self.undo(parent, length - at)? };
        for stored in self.parts.iter().flat_map(|part| &part.layers) {
            let ring = |slot: usize| stored.slice(0, slot..=slot);
            ring(child.slot)?.copy_from(&ring(parent.slot)?)?;
        }
        self.sequences.insert(child_id, child);
        Ok(())
    }

    fn pop(&mut self, id: i64, count: usize) -> Result<()> {
        self.sequences.insert(id, self.undo(find(&self.sequences, id)?, count)?);
        self.step = None;
        Ok(())
    }

    fn begin(&mut self, ids: &[i64], lengths: &[usize], parents: Option<&[i64]>) -> Result<()> {
        batch_size(ids, lengths, parents)?;
        let chains = lengths.iter().flat_map(|length| -1..*length as i64 - 1);
        ensure!(
            parents.is_none_or(|parents| parents.iter().copied().eq(chains)),
            UNSUPPORTED,
            "a recurrent state takes only chains of tokens, not trees"
        );
        let members =
            ids.iter().map(|id| find(&self.sequences, *id)).collect::<Result<Vec<_>>>()?;
        let upload = |field: fn(&Sequence) -> usize| {
            let device = self.parts[0].layers[0].device();
            upload_list(members.iter().map(|member| field(member) as i32), device)
        };
        self.step = Some(Step {
            members: ids.iter().copied().zip(lengths.iter().copied()).collect(),
            slots: upload(|member| member.slot)?,
            places: upload(|member| member.now)?,
        });
        Ok(())
    }

    fn end(&mut self) {
        for (id, count) in self.step.take().map(|step| step.members).unwrap_or_default() {
            self.sequences.entry(id).and_modify(|sequence| {
                sequence.length = sequence.length.saturating_add(count);
                sequence.now = (sequence.now + 1) % self.ring;
                // The states inside a longer step were never stored.
                sequence.history =
                    if count > 1 { 0 } else { (sequence.history + 1).min(self.ring - 1) };
            });
        }
    }
}
