//! An op's declarations with their names resolved and their patterns parsed, once, at load.

use std::sync::atomic::{AtomicU64, Ordering};

use opdock_abi::manifest::{ArgSchema, OpSchema, Pattern};

pub(crate) struct Rules {
    pub(crate) inputs: Vec<Rule>,
    pub(crate) outputs: Vec<Rule>,
    /// Only for an op whose plans depend on no param, and on sizes only in that some are equal. It is never reused.
    pub(crate) outline_id: Option<u64>,
}

/// Each number is the position of an input.
pub(crate) struct Rule {
    pub(crate) pattern: Option<Pattern>,
    /// Whether the pattern has arithmetic.
    pub(crate) computes: bool,
    pub(crate) shape_of: Option<usize>,
    pub(crate) dtype_of: Option<usize>,
    pub(crate) format_of: Option<usize>,
    pub(crate) structure_of: Option<usize>,
    pub(crate) reuses: Option<usize>,
}

impl Rules {
    /// `op` must come from a validated manifest, in which every name resolves and every pattern parses.
    pub(crate) fn new(op: &OpSchema) -> Self {
        let input = |name: &Option<String>| op.input_index(name.as_deref()?);
        let rule = |arg: &ArgSchema| {
            let pattern: Option<Pattern> = arg.shape.as_deref().and_then(|pattern| pattern.parse().ok());
            Rule {
                computes: pattern.as_ref().is_some_and(Pattern::computes),
                pattern,
                shape_of: input(&arg.shape_of),
                dtype_of: input(&arg.dtype_of),
                format_of: input(&arg.format_of),
                structure_of: input(&arg.structure_of),
                reuses: input(&arg.reuses),
            }
        };
        let all = |args: &[ArgSchema]| if op.trimmed { Vec::new() } else { args.iter().map(rule).collect() };
        let (inputs, outputs): (Vec<_>, Vec<_>) = (all(&op.inputs), all(&op.outputs));

        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let names_a_param = |pattern: &Pattern| pattern.names().iter().any(|name| op.param_index(name).is_some());
        let is_simple = |rule: &Rule| !rule.computes && !rule.pattern.as_ref().is_some_and(names_a_param);
        let has_outline = op.hooks.is_empty()
            && !op.outputs.iter().any(|output| output.list)
            && inputs.iter().chain(&outputs).all(is_simple);
        Self { inputs, outputs, outline_id: has_outline.then(|| NEXT_ID.fetch_add(1, Ordering::Relaxed)) }
    }
}
