//! The layout of large maps: open addressing in blocks of sixteen slots.
//!
//! Keys with one home slot form a chain, which starts in that slot. Each slot's state byte says
//! whether it starts a chain, and how far on the chain's next slot is. A second list links the
//! slots in insertion order.

mod editor;

use std::mem::MaybeUninit;

pub(super) use self::editor::Editor;
use super::{Key, Pair};

const BLOCK: usize = 16;
const EMPTY: u8 = 0xFF;
/// Marks a slot that continues a chain.
const CONTINUES: u8 = 0x80;
/// The distance that each state's low bits stand for. Zero ends the chain.
const JUMPS: [usize; 126] = {
    const FAR: [usize; 43] = [
        8515,
        19110,
        42778,
        96141,
        216153,
        486591,
        1092981,
        2458653,
        5532801,
        12442566,
        27993903,
        62983476,
        141717030,
        318844378,
        717352503,
        1614057336,
        3631522476,
        8170957530,
        18384510628,
        41364789378,
        93070452520,
        209408356380,
        471168559170,
        1060128894105,
        2385289465695,
        5366898840628,
        12075518705635,
        27169915244790,
        61132312065111,
        137547689707000,
        309482283181501,
        696335127828753,
        1566753995631385,
        3525196511162271,
        7931691992677701,
        17846306936293605,
        40154190677507445,
        90346928918121501,
        203280589587557251,
        457381325854679626,
        1029107982097042876,
        2315492959180353330,
        5209859154120846435,
    ];
    let (mut jumps, mut code) = ([0; 126], 0);
    while code < jumps.len() {
        jumps[code] = match code {
            ..16 => code,
            // The triangular numbers from 21 on.
            16..83 => (code - 10) * (code - 9) / 2,
            _ => FAR[code - 83],
        };
        code += 1;
    }
    jumps
};
const NO_SLOT: u64 = u64::MAX;

#[repr(C)]
struct Slot {
    entry: Pair,
    previous: u64,
    next: u64,
}

#[repr(C)]
pub(super) struct Block {
    states: [u8; BLOCK],
    slots: [MaybeUninit<Slot>; BLOCK],
}

/// # Safety
/// The list that starts at slot `first` of `blocks` links `len` occupied slots.
pub(super) unsafe fn places(blocks: *mut Block, first: u64, len: usize) -> Vec<*mut Pair> {
    let mut next = first as usize;
    // SAFETY: `first`, and the `next` of each of the `len` slots but the last, is an occupied slot.
    let follow = |_| unsafe {
        let slot = (&raw mut (*blocks.add(next / BLOCK)).slots[next % BLOCK]).cast::<Slot>();
        next = (*slot).next as usize;
        &raw mut (*slot).entry
    };
    (0..len).map(follow).collect()
}

/// The entry with `key`, found along the chain of its home slot.
///
/// # Safety
/// `blocks` holds `slots` slots in this layout, which stay as they are for `'a`.
pub(super) unsafe fn find<'a>(
    blocks: *const Block,
    slots: usize,
    key: &Key<'_>,
) -> Option<&'a Pair> {
    // SAFETY: there is a block for every sixteen slots.
    let blocks = unsafe { std::slice::from_raw_parts(blocks, slots.div_ceil(BLOCK)) };
    let state = |at: usize| blocks[at / BLOCK].states[at % BLOCK];
    let mut at = Some(home(spread(key), slots)).filter(|home| state(*home) & CONTINUES == 0)?;
    loop {
        // SAFETY: a slot that starts or continues a chain is occupied.
        let entry = &unsafe { blocks[at / BLOCK].slots[at % BLOCK].assume_init_ref() }.entry;
        if Key::of(entry[0].view()) == *key {
            return Some(entry);
        }
        at = (at + JUMPS.get(usize::from(state(at) & !CONTINUES)).filter(|jump| **jump > 0)?)
            % slots;
    }
}

fn home(hash: u64, slots: usize) -> usize {
    (hash >> (64 - slots.ilog2())) as usize
}

pub(super) fn digest(key: &Key<'_>) -> u64 {
    let absorb = |state: u64, chunk: &[u8]| {
        let word = chunk.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
        state.wrapping_mul(1_099_511_628_211).wrapping_add(word) % 2_147_483_647
    };
    match *key {
        Key::Content(_, bytes) => bytes.chunks(8).fold(0, absorb),
        Key::Bits(_, bits) => bits,
    }
}

/// The number that C++ code derives a key's home slot from: the top bits are used.
fn spread(key: &Key<'_>) -> u64 {
    let (Key::Content(type_index, _) | Key::Bits(type_index, _)) = *key;
    let type_index = type_index as u64;
    (type_index ^ digest(key).wrapping_add(0x9e37_79b9 + (type_index << 6) + (type_index >> 2)))
        .wrapping_mul(11_400_714_819_323_198_485)
}

/// Every slot's state, and each key's slot.
pub(super) struct Plan {
    states: Vec<u8>,
    slots: Vec<usize>,
}

impl Plan {
    /// `None` if keys collide so badly that no reasonable table has short enough jumps.
    pub(super) fn new<'a>(keys: impl Iterator<Item = Key<'a>>) -> Option<Self> {
        let hashes: Vec<_> = keys.map(|key| spread(&key)).collect();
        (1..5).find_map(|doublings| {
            Self::with_size(&hashes, (hashes.len().next_power_of_two() << doublings).max(BLOCK))
        })
    }

    fn with_size(hashes: &[u64], size: usize) -> Option<Self> {
        let homes = hashes.iter().map(|hash| home(*hash, size));
        let mut states = vec![EMPTY; size];
        homes.clone().for_each(|home| states[home] = 0);
        let mut chain_ends = vec![None; size];
        let place = |home: usize| {
            let slot = match chain_ends[home] {
                None => home,
                Some(end) => {
                    let next = |code: usize| (end + JUMPS[code]) % size;
                    let code = (1..JUMPS.len()).find(|code| states[next(*code)] == EMPTY)?;
                    states[end] |= code as u8;
                    states[next(code)] = CONTINUES;
                    next(code)
                }
            };
            Some(*chain_ends[home].insert(slot))
        };
        let slots = homes.map(place).collect::<Option<_>>()?;
        Some(Self { states, slots })
    }

    pub(super) fn slot_count(&self) -> usize {
        self.states.len()
    }

    pub(super) fn block_count(&self) -> usize {
        self.states.len() / BLOCK
    }

    /// The blocks, and the first and last slot in insertion order.
    pub(super) fn fill(&self, entries: Vec<Pair>) -> (Vec<Block>, [u64; 2]) {
        let block = |states: &[u8; BLOCK]| Block {
            states: *states,
            slots: [const { MaybeUninit::uninit() }; BLOCK],
        };
        let mut blocks: Vec<_> = self.states.as_chunks().0.iter().map(block).collect();
        let link = |position: usize| self.slots.get(position).map_or(NO_SLOT, |slot| *slot as u64);
        for (position, (entry, slot)) in entries.into_iter().zip(&self.slots).enumerate() {
            blocks[slot / BLOCK].slots[slot % BLOCK].write(Slot {
                entry,
                previous: link(position.wrapping_sub(1)),
                next: link(position + 1),
            });
        }
        (blocks, [link(0), link(self.slots.len().wrapping_sub(1))])
    }
}
