//! The fuzz targets' properties, on seeded inputs: valid documents, and damaged ones.

#[path = "../../fuzz/src/documents.rs"]
mod properties;

use std::fs;

use opdock_abi::manifest::{Axis, Expr, Manifest, Pattern};
use opdock_host::{AbiVersion, DimOp, ErrorKind, SavedCall, StoredManifest, Value};
use opdock_tests::{assert_error, compile_c, quick_or, repository, seeded};
use proptest::{prelude::*, sample::Index, test_runner::TestRunner};

fn seed(name: &str) -> Vec<u8> {
    fs::read(repository().join("fuzz/seeds").join(name)).unwrap()
}

fn for_all<S: Strategy>(strategy: S, property: impl Fn(S::Value)) {
    let outcome = TestRunner::new(seeded(quick_or(500, 50_000))).run(&strategy, |case| {
        property(case);
        Ok(())
    });
    outcome.unwrap();
}

/// Checks `property` of the original with a few bytes replaced, removed, or copied from elsewhere in it.
fn when_damaged(original: Vec<u8>, property: fn(&[u8])) {
    property(&original);
    for_all(prop::collection::vec((0..3, any::<(Index, Index, u8)>(), 1..12usize), 1..4), |edits| {
        let mut bytes = original.clone();
        for (kind, (at, from, byte), length) in edits {
            let (at, from) = (at.index(bytes.len()), from.index(original.len()));
            match kind {
                0 => bytes[at] = byte,
                1 => drop(bytes.drain(at..bytes.len().min(at + length))),
                _ => bytes[at..].iter_mut().zip(&original[from..]).take(length).for_each(|(to, from)| *to = *from),
            }
        }
        property(&bytes);
    });
}

/// A size as a tree, and as text with every parenthesis written.
fn size() -> impl Strategy<Value = (Expr, String)> {
    let number = (0..=i64::MAX).prop_map(|number| (Expr::Number(number), number.to_string()));
    let name = "[a-z_][a-z0-9_]{0,3}".prop_map(|name| (Expr::Name(name.clone()), name));
    prop_oneof![number, name].prop_recursive(4, 16, 2, |side| {
        (prop::sample::select(DimOp::ALL), side.clone(), side).prop_map(|(op, (a, left), (b, right))| {
            let is_function = matches!(op, DimOp::Min | DimOp::Max);
            let text = if is_function { format!("{op}({left},{right})") } else { format!("({left}{op} {right})") };
            (Expr::Apply(op, a.into(), b.into()), text)
        })
    })
}

fn value() -> impl Strategy<Value = Value> {
    let single = prop_oneof![
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<u64>().prop_map(|bits| f64::from_bits(bits).into()),
        any::<u64>().prop_map(|bits| f64::from_bits(bits | 0x7ff << 52).into()),
        any::<String>().prop_map(Value::from),
    ];
    prop_oneof![single.clone(), prop::collection::vec(single, 0..4).prop_map(Value::List)]
}

#[test]
fn shape_patterns() {
    for_all(size(), |(tree, text)| {
        let text = format!("[{text}]");
        assert_eq!(text.parse::<Pattern>().unwrap().axes(), [Axis::Size(tree)]);
        properties::pattern(text.as_bytes());
    });
    when_damaged(seed("pattern/arithmetic"), properties::pattern);
}

#[test]
fn manifests() {
    assert_eq!(Manifest::from_json(&seed("manifest/features.json")).unwrap().ops.len(), 4);
    when_damaged(seed("manifest/features.json"), properties::manifest);
    let later = Manifest::from_export(&seed("manifest/later.json")).unwrap().manifest;
    assert_eq!((later.ops.len(), later.skipped_ops.len()), (3, 1));
    when_damaged(seed("manifest/later.json"), properties::manifest);
}

/// The seed is `stamp.c` with a note from `objcopy`, and then the text of `later.json`.
#[test]
fn stored_manifests() {
    let path = repository().join("fuzz/seeds/stored_manifest/library");
    assert_eq!(StoredManifest::read(&path).unwrap().unwrap().manifest().name, "old");
    when_damaged(fs::read(path).unwrap(), properties::stored_manifest);
}

#[test]
fn no_manifest_is_stored_where_that_would_spoil_the_library() {
    let library = seed("stored_manifest/library");
    assert!(StoredManifest::store(&library, "{}").unwrap().is_some());
    let table = usize::from_le_bytes(*library[40..].first_chunk().unwrap());
    let size_of_names = table + 9 * 64 + 32;
    let index_of_names = 62;
    // There are no names, or they are said to be in the section of symbols.
    for (at, byte) in [(size_of_names, 0), (index_of_names, 3)] {
        let mut damaged = library.clone();
        damaged[at] = byte;
        assert_error(StoredManifest::store(&damaged, "{}"), ErrorKind::InvalidPlugin, &["no table of sections"]);
    }
}

#[test]
fn stamps() {
    let folder = tempfile::tempdir().unwrap();
    let small = ["-nostdlib", "-s", "-Wl,-z,noseparate-code,-z,norelro"];
    let library = fs::read(compile_c("fuzz/seeds/stamp.c", &folder.path().join("a.so"), &small)).unwrap();
    assert_eq!(AbiVersion::of_library(&library).unwrap(), AbiVersion::CURRENT);
    when_damaged(library, properties::stamp);
}

#[test]
fn saved_calls() {
    for_all(value(), |value| {
        let text =
            serde_json::json!({"opdock_call": 1, "plugin": "p", "op": "f", "op_version": 1, "params": {"a": value}});
        let saved = SavedCall::from_bytes(text.to_string().as_bytes()).unwrap();
        assert_eq!(saved.params().collect::<Vec<_>>(), [("a", &value)]);
        properties::saved_call(text.to_string().as_bytes());
    });
    when_damaged(seed("saved_call/values.json"), properties::saved_call);
}
