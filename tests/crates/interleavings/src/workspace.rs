//! The workspace stack: its owner lends and takes back while other threads recall its blocks.

#[path = "../../../../src/device/pool/stack.rs"]
mod stack;

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use shuttle::sync::atomic as sync;
use shuttle::thread;
use stack::{Kept, Stack};

const SIZE: usize = 64;

/// A stack of blocks 1 and 2, and the blocks that have left it for the pool.
struct Shared {
    stack: Stack,
    pooled: Mutex<Vec<usize>>,
}

fn block(number: usize) -> Kept {
    (NonNull::new(std::ptr::without_provenance_mut(number)).unwrap(), SIZE)
}

impl Shared {
    fn new() -> Arc<Self> {
        let stack = Stack::new();
        for number in [1, 2] {
            assert_eq!(stack.push_new(block(number)), Some(None));
        }
        stack.pop_all_but(0);
        Arc::new(Self { stack, pooled: Mutex::default() })
    }

    fn receive(&self, (data, _): Kept) {
        self.pooled.lock().unwrap().push(data.addr().get());
    }

    fn recall(&self) {
        self.stack.recall(|kept| self.receive(kept));
    }

    /// Lends up to `depth` nested blocks, none of which may be in the pool meanwhile.
    fn lend(&self, depth: usize) {
        let Some(data) = (depth > 0).then(|| self.stack.push(SIZE)).flatten() else { return };
        assert!(!data.is_null());
        self.lend(depth - 1);
        thread::sleep(std::time::Duration::ZERO);
        assert!(!self.pooled.lock().unwrap().contains(&data.addr()), "a lent block was recalled");
        assert!(self.stack.pop(data));
        if self.stack.owes_recall() {
            self.recall();
        }
    }

    fn assert_pool_gets(&self, blocks: &[usize]) {
        self.recall();
        self.pooled.lock().unwrap().sort_unstable();
        assert_eq!(*self.pooled.lock().unwrap(), blocks);
    }
}

fn beside_recalls(recallers: usize, owner: fn(&Shared)) -> impl Fn() + Send + Sync {
    move || {
        let shared = Shared::new();
        let recaller = |_| {
            let shared = shared.clone();
            thread::spawn(move || shared.recall())
        };
        let recallers: Vec<_> = (0..recallers).map(recaller).collect();
        owner(&shared);
        recallers.into_iter().for_each(|recaller| recaller.join().unwrap());
        shared.assert_pool_gets(&[1, 2, 3]);
    }
}

/// As a kernel does when the stack's block is too small.
fn replace_a_block(shared: &Shared) {
    match shared.stack.push_new(block(3)) {
        Some(displaced) => {
            displaced.into_iter().for_each(|kept| shared.receive(kept));
            assert!(!shared.pooled.lock().unwrap().contains(&3), "a lent block was recalled");
            assert!(shared.stack.pop(block(3).0.as_ptr()));
        }
        None => shared.receive(block(3)),
    }
}

#[test]
fn no_block_is_recalled_while_lent_or_lost_or_doubled() {
    let owner = |shared: &Shared| {
        shared.lend(2);
        replace_a_block(shared);
        shared.lend(2);
    };
    for recallers in [1, 2] {
        let random = shuttle::scheduler::RandomScheduler::new_from_seed(1, 10_000);
        shuttle::Runner::new(random, Default::default()).run(beside_recalls(recallers, owner));
        let priorities = shuttle::scheduler::PctScheduler::new_from_seed(1, 4, 10_000);
        shuttle::Runner::new(priorities, Default::default()).run(beside_recalls(recallers, owner));
    }
}
