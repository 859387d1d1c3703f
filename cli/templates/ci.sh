#!/bin/sh
# Tests the plugin, and leaves its wheel in dist/. It needs Rust, the `opdock` command and `pip install cargo-zigbuild`.
set -eu
cd "$(dirname "$0")"

#cuda opdock ptx --check
cargo test
opdock check . --emulate # Without the flag, CUDA kernels run on a GPU, or not at all.
opdock package . -o dist
