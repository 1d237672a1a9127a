//! The graph of what needs what, and the order in which to walk it. It is pure: it makes and closes
//! nothing itself.
//!
//! Restore walks providers first, and teardown walks dependents first. A walk yields every node
//! exactly once, even one that lacks something, so that the caller's attempt reports the cause.

#[cfg(test)]
mod tests;

use crate::resource::{Dependencies, Resource};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

/// Which of the nodes that are ready goes next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Before the others, in one batch with all of this priority that are ready.
    First,
    /// One at a time, in the order in which they were added, or its reverse in a teardown.
    Normal,
    /// When nothing else is ready, in one batch.
    Last,
}

/// Why a node is yielded although it is not ready.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Obstacle {
    /// It needs something that does not exist, and that no node provides.
    Missing(Resource),
    /// It waits for a node that, directly or not, waits for itself.
    Cycle,
}

/// Nodes that do not depend on each other, and may be handled at the same time.
pub struct Batch<T> {
    pub items: Vec<T>,
    pub obstacle: Option<Obstacle>,
}

pub struct Graph<T> {
    nodes: Vec<(T, Dependencies, Priority)>,
}

impl<T> Default for Graph<T> {
    fn default() -> Self {
        Self { nodes: Vec::new() }
    }
}

/// Whether an edge stands for a need, or only for a preferred order.
#[derive(Clone, Copy, PartialEq)]
enum Edge {
    Need,
    Order,
}

impl<T> Graph<T> {
    pub fn add(&mut self, item: T, dependencies: Dependencies, priority: Priority) {
        self.nodes.push((item, dependencies, priority));
    }

    /// Keeps only the nodes that `selects`, and all that need one of those, directly or not.
    pub fn with_dependents(mut self, selects: impl Fn(&T) -> bool) -> Self {
        let mut is_kept: Vec<_> = self.nodes.iter().map(|(item, ..)| selects(item)).collect();
        loop {
            let kept = self.nodes.iter().zip(&is_kept).filter(|(_, is_kept)| **is_kept);
            let provided: HashSet<_> = kept.flat_map(|((_, it, _), _)| &it.provides).collect();
            let mut has_grown = false;
            for ((_, dependencies, _), is_kept) in self.nodes.iter().zip(&mut is_kept) {
                if !*is_kept && dependencies.needs.iter().any(|it| provided.contains(it)) {
                    (*is_kept, has_grown) = (true, true);
                }
            }
            if !has_grown {
                break;
            }
        }
        let mut is_kept = is_kept.into_iter();
        self.nodes.retain(|_| is_kept.next() == Some(true));
        self
    }

    /// The walk that makes things.
    pub fn providers_first(self) -> Walk<T> {
        self.walk(false)
    }

    /// The walk that closes things. Each batch must be dropped before the next is taken, so that
    /// it has let go of what it used.
    pub fn dependents_first(mut self) -> impl Iterator<Item = Vec<T>> {
        self.nodes.reverse();
        let mut walk = self.walk(true);
        std::iter::from_fn(move || walk.next(|_| true).map(|batch| batch.items))
    }

    fn walk(self, is_reversed: bool) -> Walk<T> {
        let mut providers = HashMap::<_, Vec<_>>::new();
        for (index, (_, dependencies, _)) in self.nodes.iter().enumerate() {
            dependencies
                .provides
                .iter()
                .for_each(|it| providers.entry(it).or_default().push(index));
        }
        let providers_of = |resource: &Resource| {
            providers.get(resource).or_else(|| providers.get(&resource.family()?))
        };

        let mut nodes = Vec::from_iter(self.nodes.iter().map(|(_, dependencies, priority)| Node {
            item: None,
            priority: *priority,
            may_reveal_bdevs: dependencies.provides.iter().any(Resource::may_reveal_bdevs),
            outside_needs: Vec::new(),
            successors: Vec::new(),
            open_needs: 0,
            open_orders: 0,
            has_been_ready: false,
        }));
        for (index, (_, dependencies, _)) in self.nodes.iter().enumerate() {
            let needs = dependencies.needs.iter().map(|it| (it, Edge::Need));
            for (resource, edge) in
                needs.chain(dependencies.after.iter().map(|it| (it, Edge::Order)))
            {
                let found = providers_of(resource);
                if found.is_none() && edge == Edge::Need {
                    nodes[index].outside_needs.push(resource.clone());
                }
                for &provider in found.into_iter().flatten().filter(|&&it| it != index) {
                    let (first, then) =
                        if is_reversed { (index, provider) } else { (provider, index) };
                    nodes[first].successors.push((then, edge));
                    *nodes[then].open_edges(edge) += 1;
                }
            }
        }
        for (node, (item, ..)) in nodes.iter_mut().zip(self.nodes) {
            node.item = Some(item);
        }

        let (ready, postponed, lacking, has_revealed) = Default::default();
        let mut walk = Walk { nodes, ready, postponed, lacking, has_revealed };
        (0..walk.nodes.len()).for_each(|index| walk.enqueue(index));
        walk
    }
}

struct Node<T> {
    /// `None` once it has been yielded.
    item: Option<T>,
    priority: Priority,
    may_reveal_bdevs: bool,
    /// The needs that no node provides. They exist already, or appear when a store is opened.
    outside_needs: Vec<Resource>,
    successors: Vec<(usize, Edge)>,
    /// How many edges of each kind lead here from nodes that have not been yielded.
    open_needs: usize,
    open_orders: usize,
    has_been_ready: bool,
}

impl<T> Node<T> {
    fn open_edges(&mut self, edge: Edge) -> &mut usize {
        match edge {
            Edge::Need => &mut self.open_needs,
            Edge::Order => &mut self.open_orders,
        }
    }
}

/// A topological sort (Kahn's algorithm) that is taken one batch at a time, because the volumes of
/// a store are unknown until the caller has opened it.
pub struct Walk<T> {
    nodes: Vec<Node<T>>,
    /// The nodes that wait for no other.
    ready: BTreeSet<(Priority, usize)>,
    /// The nodes that wait only for a preferred order.
    postponed: BTreeSet<usize>,
    /// The nodes that were ready, each with an outside need that did not exist.
    lacking: BTreeMap<usize, Resource>,
    /// Whether the last batch may have brought what those lack.
    has_revealed: bool,
}

impl<T> Walk<T> {
    /// The next batch. The caller must be done with the one before, whether or not that succeeded.
    /// `exists` says whether a need that no node provides is met at this moment.
    pub fn next(&mut self, exists: impl Fn(&Resource) -> bool) -> Option<Batch<T>> {
        if std::mem::take(&mut self.has_revealed) {
            self.lacking.retain(|&index, need| {
                let is_met = exists(need);
                self.ready.extend(is_met.then_some((self.nodes[index].priority, index)));
                !is_met
            });
        }
        loop {
            let indexes = self.take_ready(&exists);
            if !indexes.is_empty() {
                return Some(self.finish(indexes, None));
            }
            // Nothing is ready, so one preferred order is given up.
            let Some(index) = self.postponed.pop_first() else { break };
            self.make_ready(index);
        }
        let (index, obstacle) = match self.lacking.pop_first() {
            Some((index, need)) => (index, Obstacle::Missing(need)),
            None => (self.nodes.iter().position(|node| node.item.is_some())?, Obstacle::Cycle),
        };
        Some(self.finish(vec![index], Some(obstacle)))
    }

    /// Takes the next ready nodes whose outside needs exist, and sets aside those that lack one.
    fn take_ready(&mut self, exists: impl Fn(&Resource) -> bool) -> Vec<usize> {
        let mut batch = Vec::<usize>::new();
        while let Some(&(priority, index)) = self.ready.first()
            && batch.first().is_none_or(|&first| {
                priority != Priority::Normal && priority == self.nodes[first].priority
            })
        {
            self.ready.pop_first();
            match self.nodes[index].outside_needs.iter().find(|need| !exists(need)) {
                Some(need) => drop(self.lacking.insert(index, need.clone())),
                None => batch.push(index),
            }
        }
        batch
    }

    fn finish(&mut self, indexes: Vec<usize>, obstacle: Option<Obstacle>) -> Batch<T> {
        let items = indexes.iter().filter_map(|&index| self.nodes[index].item.take()).collect();
        for index in indexes {
            self.has_revealed |= self.nodes[index].may_reveal_bdevs;
            for (successor, edge) in std::mem::take(&mut self.nodes[index].successors) {
                *self.nodes[successor].open_edges(edge) -= 1;
                self.enqueue(successor);
            }
        }
        Batch { items, obstacle }
    }

    /// Puts a node into the set that its open edges call for.
    fn enqueue(&mut self, index: usize) {
        let node = &self.nodes[index];
        if node.item.is_none() || node.open_needs > 0 || node.has_been_ready {
            return;
        }
        if node.open_orders > 0 {
            self.postponed.insert(index);
        } else {
            self.postponed.remove(&index);
            self.make_ready(index);
        }
    }

    fn make_ready(&mut self, index: usize) {
        self.nodes[index].has_been_ready = true;
        self.ready.insert((self.nodes[index].priority, index));
    }
}
