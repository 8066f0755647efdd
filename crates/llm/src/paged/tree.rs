//! Guessed tokens, of which each sees only its ancestors.

use packrt::Result;

use crate::checks::ensure;

#[derive(Clone, Default)]
pub(super) struct Tree {
    /// Each node comes after its parent.
    parents: Vec<Option<usize>>,
    depths: Vec<usize>,
}

impl Tree {
    pub(super) fn len(&self) -> usize {
        self.parents.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parents.is_empty()
    }

    pub(super) fn is_chain(&self) -> bool {
        self.depths.last().is_none_or(|depth| depth + 1 == self.len())
    }

    pub(super) fn depth(&self, node: usize) -> usize {
        self.depths[node]
    }

    /// Adds nodes. The parent of a root is -1.
    pub(super) fn grow(&mut self, parents: &[i64]) -> Result<()> {
        for &parent in parents {
            let node = self.len() as i64;
            ensure!(
                (-1..node).contains(&parent),
                VALUE,
                "expected the parent of node {node} to be -1 or an earlier node, got {parent}"
            );
            let parent = usize::try_from(parent).ok();
            self.depths.push(parent.map_or(0, |parent| self.depths[parent] + 1));
            self.parents.push(parent);
        }
        Ok(())
    }

    /// The nodes from a root down to `leaf`, of which -1 has none.
    pub(super) fn path_to(&self, leaf: i64) -> Result<Vec<usize>> {
        let count = self.len();
        ensure!(
            (-1..count as i64).contains(&leaf),
            INDEX,
            "expected -1 or one of the {count} nodes that await a commit, got {leaf}"
        );
        let upwards = std::iter::successors(usize::try_from(leaf).ok(), |node| self.parents[*node]);
        let mut path: Vec<_> = upwards.collect();
        path.reverse();
        Ok(path)
    }

    /// For each node, the start and the end of its subtree in a depth-first order.
    pub(super) fn spans(&self) -> Vec<i32> {
        let mut sizes = vec![1; self.len()];
        for (node, parent) in self.parents.iter().enumerate().rev() {
            if let Some(parent) = *parent {
                sizes[parent] += sizes[node];
            }
        }
        let (mut spans, mut next_root, mut next_child) = (Vec::new(), 0, Vec::new());
        for (parent, size) in self.parents.iter().zip(sizes) {
            let next = parent.map_or(&mut next_root, |parent| &mut next_child[parent]);
            let start = std::mem::replace(next, *next + size);
            next_child.push(start + 1);
            spans.extend([start, start + size]);
        }
        spans
    }
}
