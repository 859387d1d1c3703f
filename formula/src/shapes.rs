//! The shapes of a formula's arguments: what their patterns settle at load, and broadcasting for the rest.

use opdock_sdk::manifest::{self, ArgSchema, OpSchema};
use opdock_sdk::prelude::*;

use crate::Expr;
use crate::expr::record;
use crate::graph::Level;
use crate::trace::Trace;

const ELLIPSIS: &str = "...";
const ONE: &str = "1";

/// Names and numbers, after a leading `...` or none.
#[derive(Clone, PartialEq)]
pub struct Pattern(Vec<String>);

impl Pattern {
    /// `None` for a pattern that has more than that, or that the host is about to refuse.
    fn parse(text: &str) -> Option<Self> {
        let pattern: manifest::Pattern = text.parse().ok()?;
        let axes = pattern.axes().iter().enumerate().map(|(at, axis)| match axis {
            manifest::Axis::Ellipsis if at == 0 => Some(ELLIPSIS.into()),
            manifest::Axis::Size(size @ (manifest::Expr::Name(_) | manifest::Expr::Number(_))) => {
                Some(size.to_string())
            }
            _ => None,
        });
        axes.collect::<Option<_>>().map(Self)
    }

    pub fn text(&self) -> String {
        format!("[{}]", self.0.join(", "))
    }

    pub fn has(&self, axis: &str) -> bool {
        self.0.iter().any(|own| own == axis)
    }

    /// The last axis, unless `...` hides it.
    fn last(&self) -> Option<&str> {
        self.0.last().map(String::as_str).filter(|&last| last != ELLIPSIS)
    }

    fn without_last(&self) -> Option<Self> {
        self.last().map(|_| Self(self.0[..self.0.len() - 1].to_vec()))
    }

    fn with_last_of_one(&self) -> Option<Self> {
        self.without_last().map(|leading| Self([leading.0, vec![ONE.into()]].concat()))
    }

    /// What the two broadcast to for all sizes, if `other` is no longer.
    fn join(&self, other: &Self) -> Option<Self> {
        let mut joined = self.clone();
        let start = self.0.len().checked_sub(other.0.len())?;
        for (own, other) in joined.0[start..].iter_mut().zip(&other.0) {
            match (own.as_str(), other.as_str()) {
                (a, b) if a == b => {}
                (ELLIPSIS, _) | (_, ELLIPSIS) => return None,
                (_, ONE) => {}
                (ONE, _) => own.clone_from(other),
                _ => return None,
            }
        }
        Some(joined)
    }

    /// Two axes that broadcasting pairs up though they cannot be meant to: unequal numbers, or one with a name that the
    /// other pattern has elsewhere.
    fn mismatch<'a>(&'a self, other: &'a Self) -> Option<(&'a String, &'a String)> {
        let pairs = || self.0.iter().rev().zip(other.0.iter().rev());
        let is_astray = |axis: &String| {
            !is_number(axis) && self.has(axis) && other.has(axis) && !pairs().any(|pair| pair == (axis, axis))
        };
        let mut unequal = pairs().filter(|&(a, b)| a != b && a != ONE && b != ONE);
        unequal.find(|&(a, b)| is_number(a) && is_number(b) || is_astray(a) || is_astray(b))
    }
}

fn is_number(axis: &str) -> bool {
    axis.starts_with(|first: char| first.is_ascii_digit())
}

/// What is known at load. Its lists have the inputs, and then the outputs.
pub struct Shapes {
    /// `None` if only a call's shapes tell how the inputs broadcast.
    pub patterns: Option<Vec<Pattern>>,
    /// Which arguments have one value for each row, and no axis of size 1 for it.
    pub lacks_last: Vec<bool>,
    /// Which are outputs that have one value for each row.
    pub is_per_row: Vec<bool>,
    pub independent: Vec<String>,
    /// For an op that has no patterns at all: how many of the last axes are not independent.
    pub broadcasts: Option<u32>,
}

impl Shapes {
    pub fn of(op: &OpSchema, trace: &Trace) -> Result<Self> {
        let inputs = input_patterns(op, trace.reduces());
        let whole = inputs.as_deref().and_then(broadcast_pattern);
        match (inputs, whole) {
            (Some(inputs), Some((whole, lacks_last))) if whole.last().is_some() || !trace.reduces() => {
                Self::declared(op, trace, inputs, &whole, lacks_last)
            }
            _ => Self::open(op, trace),
        }
    }

    fn declared(
        op: &OpSchema,
        trace: &Trace,
        mut patterns: Vec<Pattern>,
        whole: &Pattern,
        mut lacks_last: Vec<bool>,
    ) -> Result<Self> {
        let is_wide = |(pattern, &lacks_last): (&Pattern, &bool)| {
            whole.last().is_none() || !lacks_last && pattern.last() == whole.last()
        };
        let levels = output_levels(trace, patterns.iter().zip(&lacks_last).map(is_wide));
        let mut is_per_row = vec![false; patterns.len()];
        for (output, level) in op.outputs.iter().zip(levels) {
            let pattern = match (&output.shape, followed(op, output)) {
                (Some(text), _) => Pattern::parse(text),
                (None, Some(input)) => Some(patterns[input].clone()),
                (None, None) if level == Level::Row => whole.with_last_of_one(),
                (None, None) => Some(whole.clone()),
            };
            let is_squeezed = pattern == whole.without_last();
            let is_whole = pattern.as_ref() == Some(whole);
            let fits = is_whole || level < Level::Element && (is_squeezed || pattern == whole.with_last_of_one());
            let Some(pattern) = pattern.filter(|_| fits) else {
                let gives = whole.with_last_of_one().filter(|_| level == Level::Row).unwrap_or_else(|| whole.clone());
                bail!(
                    "the formula gives output `{}` the shape {}, but it declares another; declare that one, or none",
                    output.name,
                    gives.text()
                );
            };
            patterns.push(pattern);
            lacks_last.push(is_squeezed);
            is_per_row.push(!is_whole);
        }

        let needs_rows = trace.reduces() || is_per_row.contains(&true);
        let is_independent = |axis: &&String| {
            let is_size = is_number(axis) || op.param_index(axis).is_some();
            !is_size && whole.0.iter().filter(|own| own == axis).count() == 1
        };
        let candidates = &whole.0[..whole.0.len() - usize::from(needs_rows)];
        let independent = candidates.iter().filter(is_independent).cloned().collect();
        Ok(Self { patterns: Some(patterns), lacks_last, is_per_row, independent, broadcasts: None })
    }

    fn open(op: &OpSchema, trace: &Trace) -> Result<Self> {
        check_alignment(op)?;
        let mut is_per_row = vec![false; op.inputs.len()];
        for (output, level) in op.outputs.iter().zip(output_levels(trace, op.inputs.iter().map(|_| true))) {
            ensure!(
                level != Level::Row || output.shape.is_none(),
                "output `{}` has one value for each row, so it can have a shape pattern only if the inputs' patterns \
                 say how they broadcast, as [..., d] and [d] do",
                output.name
            );
            is_per_row.push(level == Level::Row && output.shape_of.is_none());
        }
        let is_free = op.inputs.iter().chain(&op.outputs).all(|it| it.shape.is_none() && it.rank.is_none());
        let broadcasts = is_free.then(|| trace.reduces().into());
        Ok(Self {
            patterns: None,
            lacks_last: vec![false; is_per_row.len()],
            is_per_row,
            independent: Vec::new(),
            broadcasts,
        })
    }

    pub fn are_all_alike(&self) -> bool {
        self.patterns.as_ref().is_some_and(|patterns| patterns.iter().all(|pattern| *pattern == patterns[0]))
    }
}

/// Without this, a weight for each channel would silently go along the last axis whenever the two sizes are equal.
fn check_alignment(op: &OpSchema) -> Result<()> {
    let declared = op.inputs.iter().filter_map(|input| Some((&input.name, Pattern::parse(input.shape.as_deref()?)?)));
    let declared: Vec<_> = declared.collect();
    for (at, (name, pattern)) in declared.iter().enumerate() {
        for (earlier_name, earlier) in &declared[..at] {
            if let Some((axis, earlier_axis)) = pattern.mismatch(earlier) {
                bail!(
                    "shapes broadcast from their last axes, so `{axis}` of `{name}` {} meets `{earlier_axis}` of \
                     `{earlier_name}` {}; line them up with axes of 1",
                    pattern.text(),
                    earlier.text()
                );
            }
        }
    }
    Ok(())
}

fn followed(op: &OpSchema, argument: &ArgSchema) -> Option<usize> {
    op.input_index(argument.shape_of.as_deref()?)
}

fn input_patterns(op: &OpSchema, reduces: bool) -> Option<Vec<Pattern>> {
    let leaders = op.inputs.iter().filter(|input| input.shape_of.is_none()).count();
    let mut patterns: Vec<Pattern> = Vec::new();
    for input in &op.inputs {
        patterns.push(match (&input.shape, &input.shape_of) {
            (Some(text), _) => Pattern::parse(text)?,
            (None, Some(_)) => patterns.get(followed(op, input)?)?.clone(),
            // It may have any shape, which is then that of all.
            (None, None) if leaders == 1 && reduces => {
                Pattern(vec![ELLIPSIS.into(), unused_name("d".into(), |name| op.param_index(name).is_some())])
            }
            (None, None) if leaders == 1 => Pattern(vec![ELLIPSIS.into()]),
            (None, None) => return None,
        });
    }
    Some(patterns)
}

/// `name`, with as many underscores after it as it takes.
pub fn unused_name(mut name: String, is_used: impl Fn(&str) -> bool) -> String {
    while is_used(&name) {
        name.push('_');
    }
    name
}

/// What the inputs broadcast to, and which of them lack just its last axis.
fn broadcast_pattern(inputs: &[Pattern]) -> Option<(Pattern, Vec<bool>)> {
    let longest = inputs.iter().max_by_key(|pattern| pattern.0.len())?;
    let lacks_last =
        |pattern: &Pattern| longest.join(pattern).is_none() && longest.without_last().as_ref() == Some(pattern);
    let mut aligned = inputs.iter().filter(|pattern| !lacks_last(pattern));
    let whole = aligned.try_fold(longest.clone(), |whole, pattern| whole.join(pattern))?;
    Some((whole, inputs.iter().map(lacks_last).collect()))
}

fn output_levels(trace: &Trace, are_wide: impl Iterator<Item = bool>) -> Vec<Level> {
    let input = |(position, is_wide)| Expr::input(position, if is_wide { Level::Element } else { Level::Row });
    let levels =
        || trace.replay(&are_wide.enumerate().map(input).collect::<Vec<_>>()).into_iter().map(Expr::level).collect();
    record(levels).1
}

/// The shape hook of an op whose inputs broadcast freely.
pub struct Broadcasting {
    /// This op's inputs, each with the argument of the formula whose shape it has.
    pub inputs: Vec<(String, usize)>,
    pub output_origins: Vec<usize>,
    /// The formula's own arguments.
    pub formula_inputs: Vec<String>,
    pub formula_outputs: Vec<ArgSchema>,
    pub is_per_row: Vec<bool>,
}

impl Broadcasting {
    pub fn output_shapes(&self, cx: &Infer) -> Result<Vec<Shape>> {
        let mut shapes = Vec::new();
        let mut whole = Shape::new();
        for name in &self.formula_inputs {
            let shape = cx.input(name)?.shape();
            let Some(joined) = broadcast(&whole, &shape)? else {
                bail!(
                    "`{name}` has the shape {shape:?}, which does not broadcast with {whole:?} of the inputs before it"
                );
            };
            whole = joined;
            shapes.push(shape);
        }
        for output in &self.formula_outputs {
            let mut shape = whole.clone();
            if let Some(last) = shape.last_mut().filter(|_| self.is_per_row[shapes.len()]) {
                *last = 1.into();
            }
            if let Some(name) = &output.shape_of {
                let own = cx.input(name)?.shape();
                require!(
                    are_equal(&own, &shape)?,
                    "the other inputs must broadcast to the shape {own:?} of `{name}`, not to {shape:?}"
                );
            }
            shapes.push(shape);
        }
        for (name, origin) in &self.inputs {
            if let Some(given) = cx.optional_input(name)?.map(|input| input.shape()) {
                let wanted = &shapes[*origin];
                require!(are_equal(&given, wanted)?, "expected the shape {wanted:?} for `{name}`, got {given:?}");
            }
        }
        Ok(self.output_origins.iter().map(|&origin| shapes[origin].clone()).collect())
    }
}

fn are_equal(a: &[Dim], b: &[Dim]) -> Result<bool> {
    a.iter().zip(b).try_fold(a.len() == b.len(), |same, (a, b)| Ok(same && a.equals(*b)?))
}

fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Option<Shape>> {
    let (longer, shorter) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut joined = longer.to_vec();
    for (own, &other) in joined.iter_mut().rev().zip(shorter.iter().rev()) {
        // A symbol is asked whether it is 1 only as a last resort, since the answer fixes it.
        if other.known() == Some(1) {
            continue;
        } else if own.known() == Some(1) {
            *own = other;
        } else if own.equals(other)? {
            *own = if other.known().is_some() { other } else { *own };
        } else if own.equals(1)? {
            *own = other;
        } else if !other.equals(1)? {
            return Ok(None);
        }
    }
    Ok(Some(joined))
}
