//! Each page's Rust snippets are doctests.

#[doc = include_str!("../../docs/first-op.md")]
struct FirstOp;

#[doc = include_str!("../../docs/formulas.md")]
struct Formulas;

#[doc = include_str!("../../docs/inference-ops.md")]
struct InferenceOps;

#[doc = include_str!("../../docs/signatures.md")]
struct Signatures;

#[doc = include_str!("../../docs/check.md")]
struct Check;

#[doc = include_str!("../../docs/trimming.md")]
struct Trimming;

#[doc = include_str!("../../docs/cuda.md")]
struct Cuda;

#[doc = include_str!("../../docs/emulator.md")]
struct Emulator;

#[doc = include_str!("../../docs/cpu-kernels.md")]
struct CpuKernels;

#[doc = include_str!("../../docs/embedding.md")]
struct Embedding;

#[doc = include_str!("../../docs/resilience.md")]
struct Resilience;

#[doc = include_str!("../../docs/servers.md")]
struct Servers;

#[doc = include_str!("../../docs/upgrading.md")]
struct Upgrading;

#[doc = include_str!("../../README.md")]
struct Readme;
