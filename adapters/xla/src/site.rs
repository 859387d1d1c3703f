//! One custom call of a program: its op with the params bound, and which buffers are which arguments.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use opdock_host::linux::prefer_huge_pages;
use opdock_host::{Argument, Borrowed, BoundOp, CallOptions, Device, Error, ErrorKind, Output, Plugin, Result};
use opdock_host::{Stream, Tensor, TensorView, Value};
use serde::Deserialize;
use smallvec::SmallVec;

use crate::frame::malformed;

const FORMAT_VERSION: u32 = 1;
/// With more than this, all are forgotten, and bound again as they are used.
const MOST_SITES: usize = 4096;

static KNOWN: LazyLock<RwLock<Known>> = LazyLock::new(RwLock::default);

#[derive(Default)]
struct Known {
    /// Each with the name of its build. The newest is last.
    plugins: Vec<(String, Plugin)>,
    /// By their descriptions.
    sites: HashMap<Box<[u8]>, Arc<Site>>,
    /// How often `plugins` has changed.
    offers: u64,
}

/// Lets custom calls use `plugin`, until the process ends or another is offered as the same `build`.
///
/// A call runs the build that it names. If that was never offered, as in a program that another process exported, it runs
/// the last plugin of that name.
pub fn offer(build: &str, plugin: &Plugin) {
    let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
    known.plugins.retain(|(other, _)| other != build);
    known.plugins.push((build.into(), plugin.clone()));
    known.offers += 1;
    known.sites.retain(|_, site| site.op.op().plugin().name() != plugin.name());
}

/// The attribute `call`. Exported programs hold it, so each format must stay readable.
#[derive(Deserialize)]
struct Description {
    plugin: String,
    build: String,
    op: String,
    op_version: u32,
    params: BTreeMap<String, Value>,
    /// The operands are the tensors of the inputs, in order.
    inputs: Vec<Tensors>,
    /// The results are the tensors of the outputs, and then those of the mutated inputs.
    outputs: Vec<Tensors>,
}

impl Description {
    fn read(text: &[u8]) -> Result<Self> {
        /// The one field that every format has.
        #[derive(Deserialize)]
        struct Preamble {
            opdock_xla_call: u32,
        }

        let unreadable = |error: serde_json::Error| malformed(&error.to_string());
        let Preamble { opdock_xla_call: version } = serde_json::from_slice(text).map_err(unreadable)?;
        if version != FORMAT_VERSION {
            let message = format!("the program has a call of format version {version}, which needs a newer opdock");
            return Err(Error::new(ErrorKind::Incompatible, message));
        }
        serde_json::from_slice(text).map_err(unreadable)
    }
}

/// How many tensors one argument has.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum Tensors {
    IsPresent(bool),
    List(u32),
}

impl Tensors {
    fn count(self) -> usize {
        match self {
            Self::IsPresent(is_present) => is_present.into(),
            Self::List(length) => length as usize,
        }
    }

    fn take<T>(self, tensors: &mut impl Iterator<Item = T>) -> Argument<T> {
        match self {
            Self::IsPresent(_) => tensors.take(self.count()).next().into(),
            Self::List(_) => Argument::List(tensors.take(self.count()).collect()),
        }
    }
}

pub(crate) struct Site {
    op: BoundOp,
    inputs: Vec<Tensors>,
    outputs: Vec<Tensors>,
}

impl Site {
    pub(crate) fn described_by(text: &[u8]) -> Result<Arc<Self>> {
        let offers = {
            let known = KNOWN.read().unwrap_or_else(PoisonError::into_inner);
            if let Some(site) = known.sites.get(text) {
                return Ok(site.clone());
            }
            known.offers
        };
        // Binding may wait for a worker, so it holds no lock.
        let site = Arc::new(Self::bind(Description::read(text)?)?);
        let mut known = KNOWN.write().unwrap_or_else(PoisonError::into_inner);
        if known.offers != offers {
            // Its build may have been replaced meanwhile, so it serves this call alone.
            return Ok(site);
        }
        if known.sites.len() >= MOST_SITES {
            known.sites.clear();
        }
        Ok(known.sites.entry(text.into()).or_insert(site).clone())
    }

    fn bind(Description { plugin, build, op, op_version, params, inputs, outputs }: Description) -> Result<Self> {
        let op = offered(&plugin, &build)?.op_version(&op, op_version)?;
        if (inputs.len(), outputs.len()) != (op.schema().inputs.len(), op.schema().outputs.len()) {
            return Err(Error::new(ErrorKind::Incompatible, format!("{op}: the call was made for other arguments")));
        }
        let op = op.bind(params.iter().map(|(name, value)| (name.as_str(), value.clone())))?;
        Ok(Self { op, inputs, outputs })
    }

    pub(crate) fn run(
        &self,
        operands: &[TensorView<'_>],
        results: &mut [TensorView<'_>],
        stream: Option<&Stream>,
    ) -> Result<()> {
        let declared = || self.op.schema().inputs.iter().zip(&self.inputs);
        let of_operands = || declared().flat_map(|(input, tensors)| std::iter::repeat_n(input, tensors.count()));
        let own_results: usize = self.outputs.iter().map(|tensors| tensors.count()).sum();
        let mutated = || of_operands().zip(operands).filter(|(input, _)| input.mutated).map(|(_, old)| old.as_ptr());
        let fits = of_operands().count() == operands.len()
            && results.get(own_results..).is_some_and(|new| mutated().eq(new.iter().map(TensorView::as_ptr)));
        if !fits {
            return Err(malformed("it needs a buffer for each tensor, and each mutated input aliased to a result"));
        }
        let (results, new_values) = results.split_at_mut(own_results);
        if stream.is_none() {
            // XLA maps a large result anew for each run, and its page faults would take longer than the kernel.
            results.iter().for_each(|result| prefer_huge_pages(result.as_ptr(), result.len() * result.dtype().size()));
        }

        let mut copies = SmallVec::<[Option<Tensor>; 8]>::new();
        for (input, operand) in of_operands().zip(operands) {
            // XLA may pass a mutated input's buffer as another input too.
            let is_overwritten = !input.mutated && mutated().any(|address| address == operand.as_ptr());
            // It also has every operand on the call's device.
            let device = if input.on_cpu { Device::Cpu } else { operand.device() };
            let needs_copy = is_overwritten || device != operand.device();
            copies.push(if needs_copy { Some(copy(operand, device, stream)?) } else { None });
        }

        let mut new_values = new_values.iter_mut();
        let mut borrowed = of_operands().zip(operands).zip(&copies).filter_map(|((input, operand), copy)| {
            if input.mutated {
                new_values.next().map(|new| Borrowed::Exclusive(new.to_mut()))
            } else {
                Some(Borrowed::Shared(copy.as_deref().unwrap_or(operand)))
            }
        });
        let mut inputs: SmallVec<[_; 4]> = self.inputs.iter().map(|tensors| tensors.take(&mut borrowed)).collect();
        let mut results = results.iter_mut().map(|result| result.to_mut());
        let request = |tensors: &Tensors| match tensors.take(&mut results) {
            Argument::One(result) => Output::Given(result),
            Argument::List(results) => Output::GivenList(results),
            _ => Output::Skip,
        };
        let mut outputs: SmallVec<[_; 2]> = self.outputs.iter().map(request).collect();
        let options = stream.map_or(CallOptions::new(), |stream| CallOptions::new().stream(stream));
        self.op.call_mut_with(&mut inputs, &mut outputs, &options).map(drop)
    }
}

fn offered(name: &str, build: &str) -> Result<Plugin> {
    let plugins = &KNOWN.read().unwrap_or_else(PoisonError::into_inner).plugins;
    let named = || plugins.iter().rev().filter(|(_, plugin)| plugin.name() == name);
    let found = named().find(|(other, _)| other == build).or_else(|| named().next());
    found.map(|(_, plugin)| plugin.clone()).ok_or_else(|| {
        let message =
            format!("this program uses the plugin `{name}`: pass it to opdock.jax.functions, or opdock_xla_offer");
        Error::new(ErrorKind::NotFound, message)
    })
}

/// The copy goes on the default stream, which knows nothing of XLA's, so this waits for that.
fn copy(operand: &TensorView<'_>, device: Device, stream: Option<&Stream>) -> Result<Tensor> {
    stream.map_or(Ok(()), Stream::synchronize)?;
    operand.to_device(device)
}
