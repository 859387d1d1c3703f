//! Small ops that each show one part of the SDK. Start with `add_one`.

mod add_one;
mod add_smooth;
mod axpb;
mod concat;
mod cuda;
mod full;
mod gemm;
mod gemv;
mod index_add;
mod matmul_scale;
mod quantize;
mod split;

opdock_sdk::plugin!();
