//! What opdock's parsers must do with any bytes at all.

mod documents;
mod ptx;

use std::io::Cursor;

pub use documents::{manifest, pattern, saved_call, stamp, stored_manifest};
use opdock_cli::files::{Kind, Request};
pub use ptx::ptx;

/// A tensor that is read from a file can be read again from the file that it is written to.
pub fn tensor_file(kind: Kind, bytes: &[u8]) {
    let request = Request { name: "x", ..Request::default() };
    let Ok(tensor) = kind.read(Cursor::new(bytes), request) else { return };
    let mut written = Cursor::new(Vec::new());
    if kind.write(&mut written, &[("x", &tensor)], &Default::default()).is_ok() {
        let again = kind.read(written, request).unwrap();
        assert_eq!((again.shape(), again.len()), (tensor.shape(), tensor.len()));
        // Text has neither dtypes nor the bits of a NaN.
        if kind != Kind::Mtx {
            assert_eq!((again.element(), again.bytes().unwrap()), (tensor.element(), tensor.bytes().unwrap()));
        }
    }
}
