//! Holds the order of the modules that `lib.rs` declares.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

fn source_dir() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The source of each module in a folder, with that of its submodules.
fn modules(dir: &Path) -> BTreeMap<String, String> {
    let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| {
        let text = match path.is_dir() {
            true => modules(&path).into_values().collect(),
            false => std::fs::read_to_string(&path).unwrap(),
        };
        (path.file_stem().unwrap().to_str().unwrap().to_owned(), text)
    };
    paths.map(read).collect()
}

/// The names that follow `prefix`, as in `crate::a` and `crate::{a, b::c}`.
fn names_after(prefix: &str, text: &str) -> BTreeSet<String> {
    let first_word = |text: &str| {
        text.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let names = text.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').map(first_word).collect(),
        None => vec![first_word(rest)],
    });
    names.collect()
}

/// The number of each module's group. A comment in `lib.rs` begins a group.
fn groups() -> BTreeMap<String, usize> {
    let lib = std::fs::read_to_string(source_dir().join("lib.rs")).unwrap();
    let declared = lib.split("\n// ").enumerate().skip(1).flat_map(|(number, group)| {
        names_after("mod ", group).into_iter().map(move |name| (name, number))
    });
    declared.collect()
}

#[test]
fn no_module_uses_a_later_group() {
    let (groups, mut modules) = (groups(), modules(&source_dir()));
    modules.remove("lib");
    for (name, text) in &modules {
        for (later, later_text) in modules.iter().filter(|(it, _)| groups[*it] > groups[name]) {
            assert!(!names_after("crate::", text).contains(later), "{name} imports {later}");
            // A method that a later module adds to `Target` can be called without an import.
            for block in later_text.split("\nimpl Target {").skip(1) {
                let added = names_after(" fn ", block.split("\n}").next().unwrap());
                let called = names_after("target.", text);
                let upward: Vec<_> = added.intersection(&called).collect();
                assert!(upward.is_empty(), "{name} calls {upward:?} of {later}");
            }
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_cycle() {
    let folders = source_dir().read_dir().unwrap().map(|entry| (entry.unwrap().path(), "super::"));
    for (dir, prefix) in folders.filter(|(it, _)| it.is_dir()).chain([(source_dir(), "crate::")]) {
        let mut left = modules(&dir);
        // What remains after taking away each module that imports none of the rest is a cycle.
        while let Some(lowest) = left.iter().find_map(|(name, text)| {
            let is_left = |import: &String| import != name && left.contains_key(import);
            (!names_after(prefix, text).iter().any(is_left)).then(|| name.clone())
        }) {
            left.remove(&lowest);
        }
        assert!(left.is_empty(), "there is a cycle among {:?} in {dir:?}", left.keys());
    }
}
