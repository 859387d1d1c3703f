//! An op with its params.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use opdock_abi::manifest::{BackwardWiring, OpSchema, ParamSchema, ParamType};
use opdock_abi::{DType, Device, MAX_LIST_ITEMS, Value};

use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::ffi::{Caller, Instance, Launcher, Services};
use crate::isolate::Remote;
use crate::load::Home;
use crate::{Allocator, CallOptions, Op, usage};

/// Set in the id of an op that may fall back to the CPU, since its plans differ.
const CPU_FALLBACK: u64 = 1 << 63;

/// An op whose params are checked and fixed. Clones share its state, and any number of threads may call it at once.
///
/// ```
/// # mod my_ops { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/doc/my_ops.rs")); }
/// # use opdock_host::{Host, Tensor};
/// # let plugin = Host::new().link(my_ops::PLUGIN)?;
/// let triple = plugin.op("scale")?.bind([("factor", 3.0.into())])?;
/// let y = triple.call_single(&[Tensor::from_slice(&[2], &[1.0f32, 2.0])?.input()])?;
/// assert_eq!(y.as_slice::<f32>()?, [3.0, 6.0]);
/// assert!(triple.call_single(&[Tensor::from_slice(&[1], &[1u8])?.input()]).is_err());
/// # Ok::<(), opdock_host::Error>(())
/// ```
#[derive(Clone)]
pub struct BoundOp {
    /// Never reused, so a remembered plan with this id was made for this op and these params.
    id: u64,
    shared: Arc<Shared>,
}

/// The plugin's side of a bound op.
pub(crate) enum Binding {
    Native(Instance),
    Isolated(Remote),
}

impl Binding {
    /// Where it wants the outputs of a call that names no allocator.
    #[inline]
    pub(crate) fn allocator(&self) -> Option<&'static dyn Allocator> {
        match self {
            Self::Native(_) => None,
            Self::Isolated(remote) => remote.allocator(),
        }
    }
}

/// A backward op with its forward op's params.
pub(crate) struct Backward {
    pub(crate) op: BoundOp,
    pub(crate) wiring: BackwardWiring,
}

#[repr(C)]
struct Shared {
    /// Keeps the rest off the cache line of the count of references, which threads write. Aligned memory is slow to get.
    _gap: [u64; 7],
    binding: Binding,
    op: Op,
    params: Vec<Option<Value>>,
    backward: OnceLock<Box<Backward>>,
}

impl Op {
    /// Checks these params and fills in the defaults. The result can be called any number of times, from any thread.
    pub fn bind<'a>(&self, params: impl IntoIterator<Item = (&'a str, Value)>) -> Result<BoundOp> {
        BoundOp::new(self, params).map_err(|failure| failure.in_op(self))
    }
}

impl BoundOp {
    fn new<'a>(op: &Op, given: impl IntoIterator<Item = (&'a str, Value)>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);

        let schema = op.schema();
        ensure!(!schema.trimmed, Trimmed, "the op was trimmed from this build of the plugin");
        let mut params: Vec<_> = schema.params.iter().map(|_| None).collect();
        for (name, value) in given {
            let index = op.param_index(name)?;
            let value = accept(op, &schema.params[index], value).map_err(|failure| failure.about("param", name))?;
            if params[index].replace(value).is_some() {
                return Err(error!(WrongType, "it is given twice").about("param", name));
            }
        }
        for (param, value) in schema.params.iter().zip(&mut params).filter(|(_, value)| value.is_none()) {
            if param.is_required() {
                return Err(
                    error!(WrongType, "it is required, and params are given by name").about("param", &param.name)
                );
            }
            value.clone_from(&param.default);
        }

        let binding = match op.home() {
            (Home::Native(ops), index) => Binding::Native(Instance::bind(&ops[index], schema, &params)?),
            (Home::Isolated(workers), index) => Binding::Isolated(Remote::bind(workers, index, schema, &params)?),
        };
        let shared = Shared { _gap: [0; _], binding, op: op.clone(), params, backward: OnceLock::new() };
        Ok(Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), shared: Arc::new(shared) })
    }

    /// The same op, which runs a call on a CUDA device with a CPU kernel if it has no other, and logs that once.
    ///
    /// Such a call waits for its stream, copies the inputs to the CPU, and queues the copies of the outputs back.
    #[must_use]
    pub fn with_cpu_fallback(self) -> Self {
        Self { id: self.id | CPU_FALLBACK, ..self }
    }

    pub(crate) fn falls_back_to_cpu(&self) -> bool {
        self.id & CPU_FALLBACK != 0
    }

    /// The op that was bound.
    pub fn op(&self) -> &Op {
        &self.shared.op
    }

    /// The op's name, version, arguments, params and kernels.
    pub fn schema(&self) -> &OpSchema {
        self.op().schema()
    }

    /// The name and value of each param that has one, defaults included, in the schema's order.
    pub fn params(&self) -> impl Iterator<Item = (&str, &Value)> {
        let each = self.schema().params.iter().zip(&self.shared.params);
        each.filter_map(|(param, value)| Some((param.name.as_str(), value.as_ref()?)))
    }

    /// The value of one param, if it has one.
    pub fn param(&self, name: &str) -> Option<&Value> {
        self.shared.params[self.schema().param_index(name)?].as_ref()
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// What all bindings of an op have in common, if they can share an outline of their plans.
    #[inline]
    pub(crate) fn outline_id(&self) -> Option<u64> {
        self.op().rules().outline_id.map(|id| id | self.id & CPU_FALLBACK)
    }

    pub(crate) fn binding(&self) -> &Binding {
        &self.shared.binding
    }

    /// Gets a kernel ready for frames with this many places for inputs and outputs. The plugin must not be isolated.
    pub(crate) fn launcher(
        &self,
        kernel: usize,
        device: Device,
        [inputs, outputs]: [usize; 2],
        options: &CallOptions<'_>,
    ) -> Result<Launcher> {
        let Binding::Native(instance) = self.binding() else { return Err(error!(Contract, "the op is isolated")) };
        let mut launcher = instance.launcher(kernel, device, &Services::new(self, options))?;
        (launcher.frame.input_count, launcher.frame.output_count) = (inputs as u32, outputs as u32);
        usage::record_kernel(self.plugin_name(), self.schema(), kernel)?;
        Ok(launcher)
    }

    pub(crate) fn bound_backward(&self) -> Result<&Backward> {
        if let Some(known) = self.shared.backward.get() {
            return Ok(known);
        }
        let (op, wiring) = self.op().backward_op()?;
        let params = op.schema().params.iter().zip(&wiring.params).filter_map(|(param, &source)| {
            Some((param.name.as_str(), self.param(&self.schema().params[source].name)?.clone()))
        });
        let op = op.bind(params)?;
        Ok(self.shared.backward.get_or_init(|| Box::new(Backward { op, wiring })))
    }

    /// Names this op in an error.
    #[cold]
    pub(crate) fn blame(&self, failure: Error) -> Error {
        failure.in_op(self.op())
    }
}

impl Caller for BoundOp {
    fn plugin_name(&self) -> &str {
        self.op().plugin().name()
    }
}

/// Refuses a list param that is too long. A front end asks this before it converts the items.
pub fn check_list_length(length: usize) -> Result<()> {
    ensure!(length <= MAX_LIST_ITEMS, Limit, "it has {length} items; the limit is {MAX_LIST_ITEMS}");
    Ok(())
}

fn accept(op: &Op, param: &ParamSchema, value: Value) -> Result<Value> {
    if let Some(items) = value.as_list() {
        check_list_length(items.len())?;
    }
    let kind = if param.has_type_of(&value) { ErrorKind::WrongValue } else { ErrorKind::WrongType };
    let value = param.accept(value).map_err(|cause| Error::new(kind, cause.to_string()))?;
    if param.ty == ParamType::DType {
        require_known_dtypes(op, &value)?;
    }
    Ok(value)
}

/// A plugin cannot decode a dtype that is newer than its ABI.
fn require_known_dtypes(op: &Op, value: &Value) -> Result<()> {
    let version = op.plugin().abi_version();
    match value {
        Value::List(items) => items.iter().try_for_each(|item| require_known_dtypes(op, item)),
        Value::String(name) if name.parse::<DType>().is_ok_and(|dtype| dtype.abi_minor() > version.minor) => {
            Err(error!(WrongValue, "the plugin was built for ABI {version}, which has no dtype {name}"))
        }
        _ => Ok(()),
    }
}

impl fmt::Debug for BoundOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BoundOp({}", self.op())?;
        self.params().try_for_each(|(name, value)| write!(f, ", {name}={value}"))?;
        f.write_str(")")
    }
}
