//! What an op's cases reached, and what they did not.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use opdock_host::{
    DType, Op, Value,
    manifest::{KernelSchema, OpSchema, ParamSchema, ParamType},
};
use serde_json::{Map, Value as Json, json};

use super::{Fault, compare::Reference, fill, form::Form, numbers, visit::Visit};

/// The kinds of sizes that the report misses, if none of them ran.
type Kind = (&'static str, fn(usize) -> bool);
const KINDS_OF_SIZES: [Kind; 5] = [
    ("0", |size| size == 0),
    ("1", |size| size == 1),
    ("odd", |size| size > 1 && size % 2 == 1),
    ("17 to 256", |size| (17..=256).contains(&size)),
    ("over 256", |size| size > 256),
];
/// A param with more values than this is summed up.
const MOST_VALUES_SHOWN: usize = 6;

/// The facts of a call, before any trial of it.
pub fn visit(reference: &Reference) -> Visit {
    let call = &reference.call;
    let shapes = call.inputs.iter().map(|input| input.as_slice().iter().map(|one| one.shape().to_vec()).collect());
    let params = call.schema().params.iter();
    let params = params.filter_map(|param| Some((param.name.clone(), call.param(&param.name)?.clone())));
    let mut integers = Vec::new();
    for (at, input) in call.inputs.iter().enumerate() {
        for tensor in input.as_slice().iter().filter(|tensor| fill::is_integer(tensor.dtype())) {
            let numbers = numbers::stored(tensor).unwrap_or_default();
            let numbers = || numbers.iter().map(|&number| number as i64);
            integers.extend(numbers().min().zip(numbers().max()).map(|(lowest, highest)| (at, lowest, highest)));
        }
    }
    Visit {
        kernel: reference.kernel,
        is_idle: reference.is_idle,
        is_solid: reference.is_solid(),
        shapes: shapes.collect(),
        params: params.collect(),
        integers,
        limits: Vec::new(),
        checks: BTreeSet::new(),
        independent_axis: None,
        gradients: 0,
    }
}

/// The integers that one input had.
struct Integers {
    lowest: i64,
    highest: i64,
    /// The cases in which the op limited them, and how often each name fitted that limit.
    limited_cases: usize,
    limits: Vec<(String, usize)>,
}

impl Integers {
    /// The name that nearly always fitted.
    fn limit(&self) -> Option<&str> {
        let (name, count) = self.limits.iter().rev().max_by_key(|(_, count)| count)?;
        (10 * count >= 9 * self.limited_cases).then_some(name.as_str())
    }
}

pub struct Reach {
    op: Op,
    form: Form,
    /// The kernels that ran with no empty input.
    pub kernels: BTreeSet<usize>,
    /// By name. Axes with no name count under their input's.
    sizes: Vec<(String, BTreeSet<usize>)>,
    /// The pairs of named sizes that have differed.
    unequal: BTreeSet<(String, String)>,
    /// For each input, the ranks that it had. `None` stands for its absence.
    ranks: Vec<BTreeSet<Option<usize>>>,
    /// For each param, its values. `None` stands for its absence.
    params: Vec<Vec<Option<Value>>>,
    integers: BTreeMap<usize, Integers>,
    /// How many cases looked for each kind of fault.
    checks: BTreeMap<Fault, usize>,
    independent_axes: BTreeSet<String>,
}

impl Reach {
    pub fn new(op: &Op) -> Result<Self> {
        Ok(Self {
            op: op.clone(),
            form: Form::new(op.schema())?,
            kernels: BTreeSet::new(),
            sizes: Vec::new(),
            unequal: BTreeSet::new(),
            ranks: vec![BTreeSet::new(); op.schema().inputs.len()],
            params: vec![Vec::new(); op.schema().params.len()],
            integers: BTreeMap::new(),
            checks: BTreeMap::new(),
            independent_axes: BTreeSet::new(),
        })
    }

    fn schema(&self) -> &OpSchema {
        self.op.schema()
    }

    pub fn add(&mut self, visit: &Visit) {
        self.add_sizes(visit);
        for (ranks, shapes) in self.ranks.iter_mut().zip(&visit.shapes) {
            ranks.insert(shapes.first().map(Vec::len));
        }
        if !visit.is_solid {
            return;
        }
        self.kernels.insert(visit.kernel);
        for (values, param) in self.params.iter_mut().zip(&self.op.schema().params) {
            let value = visit.params.get(&param.name).cloned();
            if !values.contains(&value) {
                values.push(value);
            }
        }
        self.add_integers(visit);
        for &check in visit.checks.iter().chain((visit.gradients > 0).then_some(&Fault::Gradient)) {
            *self.checks.entry(check).or_default() += 1;
        }
        self.independent_axes.extend(visit.independent_axis.clone());
    }

    /// Of an empty call only the zeros count. If the host answered it without the kernel, so does only a lone zero, since
    /// the kernel might have refused a second.
    fn add_sizes(&mut self, visit: &Visit) {
        let sizes = self.form.sizes(&visit.shapes, &visit.params);
        if visit.is_idle && sizes.iter().filter(|size| size.value == 0).count() > 1 {
            return;
        }
        for size in sizes.iter().filter(|size| visit.is_solid || size.value == 0) {
            let name = match size.places.first().filter(|_| !size.is_named) {
                Some(place) => format!("axes of {}", self.schema().inputs[place.input].name),
                None => size.name.clone(),
            };
            match self.sizes.iter_mut().find(|(known, _)| *known == name) {
                Some((_, values)) => _ = values.insert(size.value),
                None => self.sizes.push((name, [size.value].into())),
            }
        }
        let named = || sizes.iter().filter(|size| size.is_named && visit.is_solid);
        for a in named() {
            let others = named().filter(|b| a.name < b.name && a.value != b.value);
            self.unequal.extend(others.map(|b| (a.name.clone(), b.name.clone())));
        }
    }

    fn add_integers(&mut self, visit: &Visit) {
        for &(at, lowest, highest) in &visit.integers {
            let known = Integers { lowest, highest, limited_cases: 0, limits: Vec::new() };
            let known = self.integers.entry(at).or_insert(known);
            known.lowest = known.lowest.min(lowest);
            known.highest = known.highest.max(highest);
        }
        for (&at, known) in &mut self.integers {
            let names = Vec::from_iter(visit.limits.iter().filter(|(input, _)| *input == at).map(|(_, name)| name));
            known.limited_cases += usize::from(!names.is_empty());
            for name in names {
                match known.limits.iter_mut().find(|(own, _)| own == name) {
                    Some((_, count)) => *count += 1,
                    None => known.limits.push((name.clone(), 1)),
                }
            }
        }
    }

    /// The kernels that ran, and the others that this build has.
    fn split_kernels(&self) -> [Vec<&KernelSchema>; 2] {
        let kernels = || self.schema().kernels.iter().enumerate().filter(|(_, kernel)| !kernel.trimmed);
        [true, false]
            .map(|ran| kernels().filter(|(at, _)| self.kernels.contains(at) == ran).map(|(_, own)| own).collect())
    }

    /// The dtypes that ran, and those that only other kernels take.
    fn split_dtypes(&self) -> [Vec<DType>; 2] {
        let [ran, others] = self.split_kernels().map(|kernels| {
            let keys = kernels.into_iter().flat_map(|kernel| kernel.inputs.iter().chain(&kernel.outputs));
            keys.map(|key| key.dtype).collect::<BTreeSet<_>>()
        });
        [ran.iter().copied().collect(), others.difference(&ran).copied().collect()]
    }

    /// Pairs of named sizes that ran, but never with different values.
    fn always_equal(&self) -> Vec<(&str, &str)> {
        let has_run = |name: &&String| self.sizes.iter().any(|(own, values)| own == *name && values.last() > Some(&0));
        let names: Vec<_> = self.form.names().iter().filter(has_run).collect();
        let pairs = names.iter().flat_map(|&a| names.iter().filter(move |&&b| a < b).map(move |&b| (a, b)));
        let pairs = pairs.filter(|&(a, b)| !self.unequal.contains(&(a.clone(), b.clone())));
        pairs.map(|(a, b)| (a.as_str(), b.as_str())).collect()
    }

    /// For an optional input, "present" or "absent" if it never was.
    fn missed_states(&self, input: usize) -> Vec<&'static str> {
        let states =
            [("present", true), ("absent", false)].into_iter().filter(|_| self.schema().inputs[input].optional);
        let missed =
            states.filter(|&(_, is_present)| !self.ranks[input].iter().any(|rank| rank.is_some() == is_present));
        missed.map(|(name, _)| name).collect()
    }

    fn missed_axes(&self) -> Vec<&str> {
        let op = self.schema();
        let declared = op.independent.iter().map(String::as_str).chain(op.broadcasts.map(|_| "..."));
        declared.filter(|name| !self.independent_axes.contains(*name)).collect()
    }

    pub fn to_json(&self) -> Json {
        let op = self.schema();
        let [kernels, other_kernels] =
            self.split_kernels().map(|kernels| Vec::from_iter(kernels.into_iter().map(|own| op.describe_kernel(own))));
        let [dtypes, other_dtypes] = self.split_dtypes();
        let sizes =
            self.sizes.iter().map(|(name, ran)| (name.clone(), json!({"ran": ran, "not_run": missed_sizes(ran)})));
        let params = op.params.iter().zip(&self.params);
        let params =
            params.map(|(param, ran)| (param.name.clone(), json!({"ran": ran, "not_run": missed_values(param, ran)})));
        let inputs = op.inputs.iter().enumerate().map(|(at, input)| {
            let mut facts =
                json!({"ranks": Vec::from_iter(self.ranks[at].iter().flatten()), "not_run": self.missed_states(at)});
            if let Some(own) = self.integers.get(&at) {
                facts["integers"] = json!({"lowest": own.lowest, "highest": own.highest, "limit": own.limit()});
            }
            (input.name.clone(), facts)
        });
        json!({
            "kernels": {"ran": kernels, "not_run": other_kernels},
            "dtypes": {"ran": dtypes, "not_run": other_dtypes},
            "sizes": Map::from_iter(sizes),
            "always_equal": self.always_equal(),
            "params": Map::from_iter(params),
            "inputs": Map::from_iter(inputs),
            "independent": {"ran": self.independent_axes, "not_run": self.missed_axes()},
            "checks": self.checks,
        })
    }

    /// Each line after its title.
    pub fn to_lines(&self) -> Vec<(&'static str, String)> {
        let op = self.schema();
        let [kernels, other_kernels] = self.split_kernels();
        let devices = BTreeSet::from_iter(kernels.iter().map(|kernel| kernel.device));
        let [dtypes, _] = self.split_dtypes();
        let all = kernels.len() + other_kernels.len();
        let kernels = format!("{} of {all}, on {}, in {}", kernels.len(), join(devices, " and "), join(dtypes, ", "));

        let sizes = self.sizes.iter().map(|(name, ran)| format!("{name} {}", span(ran.iter().copied())));
        let ranks = op.inputs.iter().zip(&self.ranks).filter(|(input, _)| input.shape_of.is_none());
        let ranks = ranks.filter(|(_, ranks)| ranks.iter().flatten().count() > 1);
        let ranks =
            ranks.map(|(input, ranks)| format!("rank of {} {}", input.name, span(ranks.iter().flatten().copied())));
        let params = op.params.iter().zip(&self.params).map(|(param, ran)| format!("{} {}", param.name, summary(ran)));
        let integers = self.integers.iter().map(|(&at, own)| {
            let limit = own.limit().map(|limit| format!(" ({limit})")).unwrap_or_default();
            format!("{} {}{limit}", op.inputs[at].name, span([own.lowest, own.highest]))
        });
        let lines = [
            ("kernels", kernels),
            ("sizes", join(sizes.chain(ranks), ", ")),
            ("params", join(params, "; ")),
            ("integers", join(integers, ", ")),
            ("checks", join(self.checks.keys(), ", ")),
            ("not reached", join(self.misses(), "; ")),
        ];
        lines.into_iter().filter(|(_, text)| !text.is_empty()).collect()
    }

    fn misses(&self) -> Vec<String> {
        let op = self.schema();
        let mut misses = Vec::new();
        let mut add = |subject: &str, missed: String| {
            if !missed.is_empty() {
                misses.push(format!("{subject} {missed}"));
            }
        };
        add("dtype", join(&self.split_dtypes()[1], ", "));
        self.sizes.iter().for_each(|(name, ran)| add(name, join(missed_sizes(ran), ", ")));
        self.always_equal().into_iter().for_each(|(a, b)| add(a, format!("other than {b}")));
        for (param, ran) in op.params.iter().zip(&self.params) {
            add(&param.name, join(missed_values(param, ran).iter().map(show), ", "));
        }
        op.inputs.iter().enumerate().for_each(|(at, input)| add(&input.name, join(self.missed_states(at), ", ")));
        add("independence along", join(self.missed_axes(), ", "));
        misses
    }
}

fn missed_sizes(ran: &BTreeSet<usize>) -> Vec<&'static str> {
    KINDS_OF_SIZES.iter().filter(|(_, fits)| !ran.iter().any(|&size| fits(size))).map(|(name, _)| *name).collect()
}

/// Of the values that its declaration names.
fn missed_values(param: &ParamSchema, ran: &[Option<Value>]) -> Vec<Option<Value>> {
    let mut named: Vec<Option<Value>> = match param.ty {
        _ if param.list => Vec::new(),
        ParamType::Bool => vec![Some(false.into()), Some(true.into())],
        _ => param.choices.iter().map(|choice| Some(choice.as_str().into())).collect(),
    };
    if !param.is_required() && !named.contains(&param.default) {
        named.push(param.default.clone());
    }
    named.into_iter().filter(|value| !ran.contains(value)).collect()
}

fn summary(values: &[Option<Value>]) -> String {
    let numbers = || values.iter().flatten().filter_map(|value| Some((value.as_float()?, value)));
    let lowest = numbers().min_by(|a, b| a.0.total_cmp(&b.0));
    match lowest.zip(numbers().max_by(|a, b| a.0.total_cmp(&b.0))) {
        _ if values.len() <= MOST_VALUES_SHOWN => join(values.iter().map(show), ", "),
        Some(((_, lowest), (_, highest))) => format!("{lowest} to {highest} ({} values)", values.len()),
        None => format!("{} values", values.len()),
    }
}

fn show(value: &Option<Value>) -> String {
    value.as_ref().map_or_else(|| "absent".into(), Value::to_string)
}

/// From the first to the last of some rising numbers.
fn span<T: PartialEq + ToString>(numbers: impl IntoIterator<Item = T>) -> String {
    let mut ends = Vec::from_iter(numbers);
    ends.dedup();
    if ends.len() > 2 {
        ends.drain(1..ends.len() - 1);
    }
    join(ends, " to ")
}

fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}
