use super::{Graph, Obstacle, Priority};
use crate::resource::{Dependencies, Resource};
use std::cell::RefCell;

fn bdev(name: &str) -> Resource {
    Resource::Bdev(name.into())
}

/// A node that provides the bdev of its own name.
fn node(name: &str, needs: &[&str]) -> Dependencies {
    let needs = needs.iter().copied().map(bdev).collect();
    Dependencies { needs, provides: vec![bdev(name)], ..Dependencies::default() }
}

fn graph(nodes: &[(&'static str, &[&str])]) -> Graph<&'static str> {
    let mut graph = Graph::default();
    nodes.iter().for_each(|&(name, needs)| graph.add(name, node(name, needs), Priority::Normal));
    graph
}

/// Walks providers first while nothing exists, and joins the names of each batch with `+`.
fn walk(graph: Graph<&str>) -> Vec<(String, Option<Obstacle>)> {
    let mut walk = graph.providers_first();
    let batches = std::iter::from_fn(|| walk.next(|_| false));
    batches.map(|batch| (batch.items.join("+"), batch.obstacle)).collect()
}

fn order(graph: Graph<&str>) -> Vec<String> {
    walk(graph).into_iter().inspect(|it| assert_eq!(it.1, None)).map(|it| it.0).collect()
}

const STACK: &[(&str, &[&str])] =
    &[("mirror", &["left", "right"]), ("left", &[]), ("other", &[]), ("right", &[])];

#[test]
fn providers_come_first_and_the_rest_keep_their_order() {
    assert_eq!(order(graph(STACK)), ["left", "other", "right", "mirror"]);
}

#[test]
fn teardown_takes_dependents_first_and_the_rest_in_reverse() {
    let closed: Vec<_> = graph(STACK).dependents_first().flatten().collect();
    assert_eq!(closed, ["other", "mirror", "right", "left"]);
}

#[test]
fn numbered_bdev_waits_for_its_family() {
    let mut graph = graph(&[("top", &["Nvme0n12"])]);
    let provides = vec![Resource::NumberedBdevs("Nvme0n".into())];
    graph.add("drive", Dependencies { provides, ..Dependencies::default() }, Priority::Normal);
    assert_eq!(order(graph), ["drive", "top"]);
}

#[test]
fn node_with_a_missing_need_comes_after_all_that_can_be_made() {
    let walked = walk(graph(&[("split", &["absent"]), ("top", &["split"]), ("other", &[])]));
    let missing = Some(Obstacle::Missing(bdev("absent")));
    assert_eq!(walked, [("other".into(), None), ("split".into(), missing), ("top".into(), None)]);
}

#[test]
fn cycle_is_reported_and_each_of_its_nodes_is_yielded_once() {
    let walked = walk(graph(&[("a", &["b"]), ("b", &["a"]), ("other", &[])]));
    let cycle = Some(Obstacle::Cycle);
    assert_eq!(walked, [("other".into(), None), ("a".into(), cycle), ("b".into(), None)]);
}

#[test]
fn volume_that_no_node_names_is_waited_for_until_its_store_opens() {
    let mut graph = graph(&[("limit", &["volume"]), ("controller", &["volume"])]);
    let provides = vec![Resource::StoreOnBdev("pool".into())];
    graph.add("store", Dependencies { provides, ..Dependencies::default() }, Priority::Normal);
    graph.add("later", node("later", &[]), Priority::Normal);
    let (mut walk, made) = (graph.providers_first(), RefCell::new(Vec::new()));
    while let Some(batch) = walk.next(|_| made.borrow().contains(&"store")) {
        assert_eq!(batch.obstacle, None);
        made.borrow_mut().extend(batch.items);
    }
    assert_eq!(made.into_inner(), ["store", "limit", "controller", "later"]);
}

#[test]
fn slow_nodes_that_are_ready_together_form_one_batch() {
    let mut graph = graph(&[("file", &[]), ("on_remote", &["remote_a"])]);
    for name in ["remote_a", "remote_b"] {
        graph.add(name, node(name, &[]), Priority::Last);
    }
    for name in ["drive_a", "drive_b"] {
        graph.add(name, node(name, &[]), Priority::First);
    }
    assert_eq!(order(graph), ["drive_a+drive_b", "file", "remote_a+remote_b", "on_remote"]);
}

/// An initiator that comes after `export`, which in turn needs `exported`.
fn initiator_and_export(exported: &str) -> Graph<&'static str> {
    let mut graph = Graph::default();
    let after = vec![bdev("export"), bdev("absent")];
    graph.add("initiator", Dependencies { after, ..node("initiator", &[]) }, Priority::Normal);
    graph.add("export", node("export", &[exported]), Priority::Normal);
    graph.add("file", node("file", &[]), Priority::Normal);
    graph
}

#[test]
fn preferred_order_is_kept_and_needs_nothing() {
    assert_eq!(order(initiator_and_export("file")), ["file", "export", "initiator"]);
}

#[test]
fn preferred_order_gives_way_to_a_need() {
    assert_eq!(order(initiator_and_export("initiator")), ["file", "initiator", "export"]);
}

#[test]
fn selection_keeps_all_that_is_built_on_it_and_nothing_else() {
    let nodes: [(_, &[_]); 5] = [
        ("top", &["layer", "file"]),
        ("layer", &["drive"]),
        ("drive", &[]),
        ("file", &[]),
        ("disk", &["file"]),
    ];
    let kept = graph(&nodes).with_dependents(|it| *it == "drive");
    assert_eq!(Vec::from_iter(kept.dependents_first().flatten()), ["top", "layer", "drive"]);
}
