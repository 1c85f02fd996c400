//! Ancestry in a directed acyclic graph whose nodes are numbered parents first.

use std::collections::BTreeSet;

use super::Ix;

#[derive(Debug, Clone, Default)]
pub(super) struct Graph {
    nodes: Vec<Node>,
    /// The nodes that have no children.
    leaves: BTreeSet<Ix>,
}

#[derive(Debug, Clone)]
struct Node {
    parents: Vec<Ix>,
    depth: usize,
    /// Every node below this index is an ancestor. A shortcut for [`Graph::precedes`].
    prefix_end: Ix,
    /// Every node from this index up to the node's own is an ancestor. Another such shortcut.
    run_start: Ix,
}

impl Graph {
    /// Adds a node that is deeper than its parents, and at least `least_depth` deep.
    pub(super) fn push(&mut self, parents: Vec<Ix>, least_depth: usize) -> Ix {
        let ix = self.nodes.len();
        for parent in &parents {
            self.leaves.remove(parent);
        }
        let of_parents =
            |read: fn(&Node) -> usize| parents.iter().map(|p| read(&self.nodes[*p])).max();
        let inherited_prefix = of_parents(|node| node.prefix_end).unwrap_or(0);
        let previous = parents.iter().find(|parent| **parent + 1 == ix);
        self.nodes.push(Node {
            depth: of_parents(|node| node.depth + 1).unwrap_or(0).max(least_depth),
            prefix_end: if self.leaves.is_empty() { ix } else { inherited_prefix },
            run_start: previous.map_or(ix, |parent| self.nodes[*parent].run_start),
            parents,
        });
        self.leaves.insert(ix);
        ix
    }

    pub(super) fn parents(&self, ix: Ix) -> &[Ix] {
        &self.nodes[ix].parents
    }

    pub(super) fn depth(&self, ix: Ix) -> usize {
        self.nodes[ix].depth
    }

    /// Whether `earlier` is an ancestor of `later`.
    pub(super) fn precedes(&self, earlier: Ix, later: Ix) -> bool {
        if earlier >= later {
            return false;
        }
        let reaches =
            |ix: Ix| earlier < self.nodes[ix].prefix_end || earlier >= self.nodes[ix].run_start;
        if reaches(later) {
            return true;
        }
        let mut frontier = BTreeSet::from([later]);
        while let Some(ix) = frontier.pop_last() {
            if reaches(ix) {
                return true;
            }
            let may_descend = |p: &&Ix| **p >= earlier && self.depth(**p) >= self.depth(earlier);
            frontier.extend(self.parents(ix).iter().filter(may_descend));
        }
        false
    }

    /// The nodes that have no children, in ascending order.
    pub(super) fn leaves(&self) -> impl Iterator<Item = Ix> {
        self.leaves.iter().copied()
    }

    /// Those of `nodes` that are not a parent of another.
    pub(super) fn leaves_among(&self, nodes: BTreeSet<Ix>) -> Vec<Ix> {
        let parents = BTreeSet::from_iter(nodes.iter().flat_map(|ix| self.parents(*ix)).copied());
        nodes.difference(&parents).copied().collect()
    }

    /// Those of `nodes` that are not an ancestor of another, in ascending order.
    pub(super) fn latest(&self, nodes: impl IntoIterator<Item = Ix>) -> Vec<Ix> {
        let nodes = BTreeSet::from_iter(nodes);
        let is_ancestor = |ix: Ix| nodes.range(ix + 1..).any(|later| self.precedes(ix, *later));
        nodes.iter().copied().filter(|ix| !is_ancestor(*ix)).collect()
    }
}
