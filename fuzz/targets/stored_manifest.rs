#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| opdock_fuzz::stored_manifest(bytes));
