//! An op, its arguments and its kernels.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ExampleSchema, Later, ParamSchema, is_default};
use crate::{DType, Format, IndexType, Layout};

named_enum! {
    /// The devices that one kernel serves.
    #[derive(Default)]
    pub enum DeviceKind as "device" {
        #[default]
        Cpu = "cpu",
        Cuda = "cuda",
    }
}

named_enum! {
    /// What a hook decides. `Validate` runs first, and then the others in this order.
    pub enum Hook as "hook" {
        Device = "device",
        Shape = "shape",
        DType = "dtype",
        Format = "format",
        /// It decides nothing, and only refuses calls.
        Validate = "validate",
    }
}

named_enum! {
    /// What automatic mixed precision casts an op's f16, bf16 and f32 inputs to.
    pub enum Autocast as "autocast policy" {
        /// The 16-bit dtype that the framework was asked for, as suits a matrix product.
        Lower = "lower",
        /// f32, as suits an op that needs the range or the precision.
        F32 = "f32",
        /// The widest among them, as suits an elementwise op.
        Widest = "widest",
    }
}

/// One version of one op.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OpSchema {
    /// The second part of `plugin::op`.
    pub name: String,
    /// Starts at 1, and rises with each breaking change.
    pub version: u32,
    /// What the op computes.
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// Features newer than ABI 1.0 that it cannot work without. A host that lacks one does not see the op.
    #[serde(skip_serializing_if = "is_default")]
    pub requires: Vec<String>,
    /// The tensors that it reads, and those that it [mutates](ArgSchema::mutated).
    pub inputs: Vec<ArgSchema>,
    /// The tensors that it writes.
    pub outputs: Vec<ArgSchema>,
    /// The values that are bound before a call.
    pub params: Vec<ParamSchema>,
    /// The inference hooks that it has.
    #[serde(skip_serializing_if = "is_default")]
    pub hooks: Vec<Hook>,
    /// Its kernels, in the order of the plugin's table. The first that matches a call is chosen.
    pub kernels: Vec<KernelSchema>,
    /// Only in a plugin's own JSON: the kernels that a host of ABI 1.0 must not see.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) later_kernels: Vec<Later<KernelSchema>>,
    /// The devices on which it has a preprocess step.
    #[serde(skip_serializing_if = "is_default")]
    pub preprocess: Vec<DeviceKind>,
    /// The devices on which it has a postprocess step.
    #[serde(skip_serializing_if = "is_default")]
    pub postprocess: Vec<DeviceKind>,
    /// The name of its backward op, in the same plugin.
    #[serde(skip_serializing_if = "is_default")]
    pub backward: Option<String>,
    /// Only in a plugin's own JSON: the same, where a host of ABI 1.0 does not see that op.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) later_backward: Option<String>,
    /// The names in its patterns, or `...`, along which a call can be cut into calls whose results join to the whole's.
    #[serde(skip_serializing_if = "is_default")]
    pub independent: Vec<String>,
    /// The integer param that names the one axis of `...` that is not independent. A negative one counts from the back.
    #[serde(skip_serializing_if = "is_default")]
    pub dependent_axis: Option<String>,
    /// Its inputs broadcast as in NumPy, and it is independent along all axes of the shape that results but this many of the
    /// last. An output has that shape, but for the sizes of those axes, or else its `shape_of`.
    #[serde(skip_serializing_if = "is_default")]
    pub broadcasts: Option<u32>,
    /// What automatic mixed precision does with its inputs. With none, it leaves a call that fits a kernel alone.
    #[serde(skip_serializing_if = "is_default")]
    pub autocast: Option<Autocast>,
    /// Typical calls, from which `opdock check` and `opdock bench` start.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub examples: Vec<ExampleSchema>,
    /// It builds state once for each bound op and device.
    #[serde(skip_serializing_if = "is_default")]
    pub stateful: bool,
    /// Its CUDA work cannot be captured in a graph.
    #[serde(skip_serializing_if = "is_default")]
    pub uncapturable: bool,
    /// The compile-time key behind which a trimmed build can leave it out.
    #[serde(skip_serializing_if = "is_default")]
    pub key: String,
    /// It was left out of this build. Only its name, version and key need be there.
    #[serde(skip_serializing_if = "is_default")]
    pub trimmed: bool,
}

impl Default for OpSchema {
    fn default() -> Self {
        Self {
            name: String::new(),
            version: 1,
            description: String::new(),
            requires: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            params: Vec::new(),
            hooks: Vec::new(),
            kernels: Vec::new(),
            later_kernels: Vec::new(),
            preprocess: Vec::new(),
            postprocess: Vec::new(),
            backward: None,
            later_backward: None,
            independent: Vec::new(),
            dependent_axis: None,
            broadcasts: None,
            autocast: None,
            examples: Vec::new(),
            stateful: false,
            uncapturable: false,
            key: String::new(),
            trimmed: false,
        }
    }
}

impl OpSchema {
    /// The position of the input with this name.
    pub fn input_index(&self, name: &str) -> Option<usize> {
        self.inputs.iter().position(|input| input.name == name)
    }

    /// The position of the output with this name.
    pub fn output_index(&self, name: &str) -> Option<usize> {
        self.outputs.iter().position(|output| output.name == name)
    }

    /// The position of the param with this name.
    pub fn param_index(&self, name: &str) -> Option<usize> {
        self.params.iter().position(|param| param.name == name)
    }

    /// Whether it writes into any of its inputs.
    #[inline]
    pub fn mutates(&self) -> bool {
        self.inputs.iter().any(|input| input.mutated)
    }

    /// The inputs that it writes into, with their positions.
    pub fn mutated_inputs(&self) -> impl Iterator<Item = (usize, &ArgSchema)> {
        self.inputs.iter().enumerate().filter(|(_, input)| input.mutated)
    }

    /// The input or param that gives the length of an output list. With none, the shape hook decides.
    #[doc(hidden)]
    pub fn length_source<'a>(&self, output: &'a ArgSchema) -> Option<&'a str> {
        let is_list = |name: &&str| self.input_index(name).is_some_and(|at| self.inputs[at].list);
        output.length_of.as_deref().or(output.shape_of.as_deref().filter(is_list))
    }

    /// A kernel's key for people, such as `cpu (a: csr<i32> f32, b: f32) -> (c: f32)`.
    #[doc(hidden)]
    pub fn describe_kernel(&self, kernel: &KernelSchema) -> String {
        let side = |args: &[ArgSchema], keys: &[KernelArg]| {
            let each = args.iter().zip(keys).map(|(arg, key)| format!("{}: {key}", arg.name));
            each.collect::<Vec<_>>().join(", ")
        };
        format!(
            "{} ({}) -> ({})",
            kernel.device,
            side(&self.inputs, &kernel.inputs),
            side(&self.outputs, &kernel.outputs)
        )
    }
}

/// The signature for people, such as `rms_norm(x, weight?; eps=1e-5) -> y`. Intermediates are left out.
impl fmt::Display for OpSchema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn join<T: ToString>(items: impl Iterator<Item = T>) -> String {
            items.map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
        }
        write!(f, "{}({}", self.name, join(self.inputs.iter()))?;
        if !self.params.is_empty() {
            write!(f, "; {}", join(self.params.iter()))?;
        }
        match join(self.outputs.iter().filter(|output| !output.intermediate)) {
            outputs if outputs.is_empty() => write!(f, ")"),
            outputs => write!(f, ") -> {outputs}"),
        }
    }
}

/// An input or an output.
///
/// Each `_of` field names an input, for an input an earlier one. Between two lists it holds item by item; otherwise a
/// list stands for its first item. Where that input is absent, an input is not constrained by it, and an optional output
/// that takes its shape from it is absent too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ArgSchema {
    /// Unique among the op's arguments and params.
    pub name: String,
    /// What the argument is.
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// The dtypes that it may have. All tensors of an input list have the same, with one scale and zero point.
    #[serde(skip_serializing_if = "is_default")]
    pub dtypes: Vec<DType>,
    /// Only in a plugin's own JSON: more of them, which an older host may not know.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) later_dtypes: Vec<String>,
    /// It has the dtype of this input, with its scale and zero point, unless a hook gives an output others.
    #[serde(skip_serializing_if = "is_default")]
    pub dtype_of: Option<String>,
    /// The formats that it may have.
    #[serde(skip_serializing_if = "is_default")]
    pub formats: Vec<Format>,
    /// It has the format and index dtype of this input.
    #[serde(skip_serializing_if = "is_default")]
    pub format_of: Option<String>,
    /// Its number of axes.
    #[serde(skip_serializing_if = "is_default")]
    pub rank: Option<u32>,
    /// Its shape, as a [`Pattern`](super::Pattern).
    #[serde(skip_serializing_if = "is_default")]
    pub shape: Option<String>,
    /// It has the shape of this input.
    #[serde(skip_serializing_if = "is_default")]
    pub shape_of: Option<String>,
    /// Outputs only: when sparse, it has the entries of this input, whose indices the host copies into it.
    #[serde(skip_serializing_if = "is_default")]
    pub structure_of: Option<String>,
    /// Outputs only: it may be written over this input, if the caller asks.
    #[serde(skip_serializing_if = "is_default")]
    pub reuses: Option<String>,
    /// Kernels may take it with any strides. Otherwise the host copies what is not contiguous.
    #[serde(skip_serializing_if = "is_default")]
    pub any_strides: bool,
    /// Inputs only: the op writes into it. It is dense, and overlaps neither itself nor another argument.
    #[serde(skip_serializing_if = "is_default")]
    pub mutated: bool,
    /// Inputs only: it is on the CPU, whatever the call's device. It is dense, and not mutated.
    #[serde(skip_serializing_if = "is_default")]
    pub on_cpu: bool,
    /// A caller may leave it out. A list that is left out is empty.
    #[serde(skip_serializing_if = "is_default")]
    pub optional: bool,
    /// It is a list of tensors, with at least one unless it is optional or an output.
    #[serde(skip_serializing_if = "is_default")]
    pub list: bool,
    /// Output lists only: the list input, list param or integer param that gives its length. With none, the list is as
    /// long as the one that it takes its shape from, or else the shape hook decides.
    #[serde(skip_serializing_if = "is_default")]
    pub length_of: Option<String>,
    /// Outputs only: it is hidden from ordinary callers, and computed only when asked for.
    #[serde(skip_serializing_if = "is_default")]
    pub intermediate: bool,
    /// Outputs only: along an independent axis that it lacks, it is the sum of what the pieces of a call give.
    #[serde(skip_serializing_if = "is_default")]
    pub summed: bool,
    /// Inputs only: automatic mixed precision leaves it as it is, and gives its dtype to the inputs that share that.
    #[serde(skip_serializing_if = "is_default")]
    pub never_cast: bool,
    /// Inputs only: it was computed from the other inputs, so it gets no gradient. The backward op differentiates through it.
    #[serde(skip_serializing_if = "is_default")]
    pub derived: bool,
    /// In a backward op: an input is the gradient of this forward output, and an output that of this forward input.
    #[serde(skip_serializing_if = "is_default")]
    pub gradient_of: Option<String>,
    /// In a backward op, for inputs only: it is this forward input or output.
    #[serde(skip_serializing_if = "is_default")]
    pub value_of: Option<String>,
}

/// The name, with `!` if mutated, `...` if a list and `?` if optional.
impl fmt::Display for ArgSchema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = |applies, mark| if applies { mark } else { "" };
        write!(f, "{}{}{}{}", self.name, mark(self.mutated, "!"), mark(self.list, "..."), mark(self.optional, "?"))
    }
}

/// One kernel: the device and tensor types that it serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct KernelSchema {
    /// Where it runs.
    pub device: DeviceKind,
    /// Features newer than ABI 1.0 that it cannot work without. A host that lacks one does not see the kernel.
    #[serde(skip_serializing_if = "is_default")]
    pub requires: Vec<String>,
    /// One entry for each of the op's inputs.
    pub inputs: Vec<KernelArg>,
    /// One entry for each of the op's outputs.
    pub outputs: Vec<KernelArg>,
    /// The compile-time key behind which a trimmed build can leave it out.
    #[serde(skip_serializing_if = "is_default")]
    pub key: String,
    /// It was left out of this build.
    #[serde(skip_serializing_if = "is_default")]
    pub trimmed: bool,
}

/// How a kernel takes one argument.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KernelArg {
    /// The dtype of its elements.
    pub dtype: DType,
    /// Its format.
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Format,
    /// The dtype of its indices, if it is sparse.
    #[serde(default, skip_serializing_if = "is_default")]
    pub index: Option<IndexType>,
    /// The kernel takes it with any strides.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strided: bool,
    /// The kernel takes it with any strides, as long as its last axis is contiguous.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rows: bool,
    /// Outputs only: its size depends on the data, so the kernel asks the host to allocate it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allocates: bool,
}

impl KernelArg {
    /// The format and index dtype together.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.index.map_or(Layout::Dense, |index| Layout::new(self.format, index))
    }
}

/// Such as `f32` or `csr<i32> f32`. Usage files store this text, so it never changes.
impl fmt::Display for KernelArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.layout() {
            Layout::Dense => self.dtype.fmt(f),
            sparse => write!(f, "{sparse} {}", self.dtype),
        }
    }
}
