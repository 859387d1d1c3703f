//! What each parser must do with any bytes at all. The fuzz targets and the seeded tests both check this.

use std::io::Write;

use opdock_abi::manifest::{Independence, Manifest, Pattern};
use opdock_host::{AbiVersion, ErrorKind, SavedCall, StoredManifest};

/// A pattern that parses prints as one that means the same.
pub fn pattern(bytes: &[u8]) {
    let Ok(pattern) = String::from_utf8_lossy(bytes).parse::<Pattern>() else { return };
    assert!(pattern.min_rank() <= opdock_abi::MAX_RANK);
    let printed = pattern.to_string();
    // Printing adds spaces, which may take a text past the limit.
    if printed.len() <= 1024 {
        assert_eq!(printed.parse(), Ok(pattern));
    }
}

/// A manifest that is accepted can be shown, has only patterns that parse, and survives being written and read.
pub fn manifest(bytes: &[u8]) {
    let Ok(manifest) = Manifest::from_json(bytes) else { return };
    for op in manifest.ops.iter().filter(|op| !op.trimmed) {
        assert!(op.to_string().starts_with(&op.name));
        assert!(op.kernels.iter().all(|kernel| op.describe_kernel(kernel).contains("->")));
        assert_eq!(manifest.backward_of(op).is_some(), op.backward.is_some());
        let ranks = vec![Some(3); op.inputs.len()];
        for axis in Independence::new(op).unwrap().axes(&ranks, Some(-1)) {
            assert_eq!((axis.inputs.len(), axis.outputs.len()), (op.inputs.len(), op.outputs.len()));
        }
        for shape in op.inputs.iter().chain(&op.outputs).filter_map(|argument| argument.shape.as_deref()) {
            shape.parse::<Pattern>().unwrap();
        }
        for param in &op.params {
            assert!(param.default.iter().all(|default| param.accept(default.clone()).as_ref() == Ok(default)));
        }
    }
    assert_eq!(Manifest::from_json(&serde_json::to_vec(&manifest).unwrap()), Ok(manifest));
}

/// A library is read or refused, and gives back a manifest that is stored in it.
///
/// Damage to a stored manifest ends at its checksum. So the text after the last zero is stored anew, with a right one.
pub fn stored_manifest(bytes: &[u8]) {
    let is_plugin = read_stored(bytes).is_ok();
    let json = String::from_utf8_lossy(bytes.rsplit(|&byte| byte == 0).next().unwrap());
    let Ok(Some(library)) = StoredManifest::store(bytes, &json) else { return };
    assert!(matches!(StoredManifest::store(&library, &json), Ok(None)), "it does not have what was stored");
    if is_plugin {
        let exported = Manifest::from_export(json.as_bytes()).ok().map(|export| export.manifest);
        assert_eq!(read_stored(&library).ok().flatten(), exported);
    }
}

fn read_stored(library: &[u8]) -> Result<Option<Manifest>, ErrorKind> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(library).unwrap();
    let stored = StoredManifest::read(file.path()).map_err(|error| {
        assert!(matches!(error.kind(), ErrorKind::InvalidPlugin | ErrorKind::Incompatible), "{error}");
        error.kind()
    });
    Ok(stored?.map(|stored| {
        assert_eq!(Manifest::from_json(stored.json().as_bytes()).as_ref(), Ok(stored.manifest()));
        stored.manifest().clone()
    }))
}

/// A version is only ever read from a stamp that is in the file.
pub fn stamp(bytes: &[u8]) {
    match AbiVersion::of_library(bytes) {
        Ok(version) => {
            let stamp = [&b"opdock\0\0"[..], &version.major.to_ne_bytes(), &version.minor.to_ne_bytes()].concat();
            assert!(bytes.windows(stamp.len()).any(|window| window == stamp));
        }
        Err(error) => assert!(matches!(error.kind(), ErrorKind::InvalidPlugin | ErrorKind::Incompatible), "{error}"),
    }
}

/// A saved call that is accepted comes back exactly from the bytes that it writes.
pub fn saved_call(bytes: &[u8]) {
    let Ok(saved) = SavedCall::from_bytes(bytes) else { return };
    assert_eq!(SavedCall::from_bytes(&saved.to_bytes().unwrap()).unwrap(), saved);
}
