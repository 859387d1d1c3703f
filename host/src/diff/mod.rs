//! What changed between two builds of a plugin, and whether that breaks callers.

mod arguments;
mod log;
mod params;

use std::collections::HashMap;

use opdock_abi::manifest::{Autocast, Hook, KernelSchema, Manifest, OpSchema};

pub use log::Change;
use log::Log;

use crate::error::{Result, ensure, error};
use crate::{Op, Plugin};

impl Change {
    /// Lists what changed from `old` to `new`.
    ///
    /// ```
    /// use opdock_host::{Change, manifest::Manifest};
    ///
    /// let old = Manifest::from_json(br#"{"manifest_version": 1, "name": "ops", "ops": []}"#)?;
    /// let new = Manifest::from_json(br#"{"manifest_version": 1, "name": "tools", "ops": []}"#)?;
    /// assert!(Change::between(&old, &new).iter().any(Change::is_breaking));
    /// # Ok::<(), opdock_host::manifest::Invalid>(())
    /// ```
    pub fn between(old: &Manifest, new: &Manifest) -> Vec<Self> {
        let mut changes = Vec::new();
        compare_plugins(old, new, &mut Log { place: "plugin".into(), changes: &mut changes });
        compare_op_lists(old, new, &mut changes);
        changes
    }

    /// Whether a call that worked may now fail, or mean something else.
    pub fn is_breaking(&self) -> bool {
        self.breaking
    }

    /// Whether it leaves a call to one version of an op alone, but changes what a bare name runs, or what autocast does.
    pub fn is_warning(&self) -> bool {
        self.warning
    }
}

impl Plugin {
    /// The op that `schema` describes, if it still serves callers that were written for `schema`.
    ///
    /// `schema` is one op of a manifest, as JSON. The wrappers that `opdock bindgen` writes find their ops with this.
    pub fn op_compatible_with(&self, schema: &str) -> Result<Op> {
        let old: OpSchema =
            serde_json::from_str(schema).map_err(|cause| error!(WrongValue, "malformed op schema: {cause}"))?;
        let op = self.op_version(&old.name, old.version)?;
        // A trimmed op does no harm until it is bound, and says so then.
        if !op.schema().trimmed {
            let mut changes = Vec::new();
            compare_ops(&old, op.schema(), &mut Log { place: op.to_string(), changes: &mut changes });
            let broken: Vec<_> = changes.iter().filter(|change| change.breaking).map(Change::to_string).collect();
            ensure!(broken.is_empty(), Incompatible, "the plugin no longer matches its caller: {}", broken.join("; "));
        }
        Ok(op)
    }
}

fn compare_plugins(old: &Manifest, new: &Manifest, log: &mut Log<'_>) {
    log.value(true, "the name", Some(&old.name), Some(&new.name));
    let [old_version, new_version] = [old, new].map(|side| Some(&side.version).filter(|version| !version.is_empty()));
    log.value(false, "the version", old_version, new_version);
    log.description(&old.description, &new.description);
    log.flag(new.aborts_on_panic, "built with panic=abort", old.aborts_on_panic, new.aborts_on_panic);

    // A region that is gone was only unmarked. One that is trimmed refuses calls.
    let was_trimmed: HashMap<_, _> = old.regions.iter().map(|region| (&region.key, region.trimmed)).collect();
    for region in &new.regions {
        let before = was_trimmed.get(&region.key).is_some_and(|&trimmed| trimmed);
        log.within("region", &region.key).flag(region.trimmed, "trimmed", before, region.trimmed);
    }
}

fn compare_op_lists(old: &Manifest, new: &Manifest, changes: &mut Vec<Change>) {
    fn index(manifest: &Manifest) -> HashMap<(&str, u32), &OpSchema> {
        manifest.ops.iter().map(|op| ((op.name.as_str(), op.version), op)).collect()
    }
    let (old_ops, new_ops) = (index(old), index(new));
    let (old_newest, new_newest) = (newest_ops(old), newest_ops(new));
    for op in &old.ops {
        let log = &mut Log { place: label(op), changes };
        match new_ops.get(&(&op.name, op.version)) {
            None => log.add(!op.trimmed, "the op was removed"),
            Some(now) if op.trimmed || now.trimmed => log.flag(now.trimmed, "trimmed", op.trimmed, now.trimmed),
            Some(now) => compare_ops(op, now, log),
        }
    }
    for op in new.ops.iter().filter(|op| !old_ops.contains_key(&(&op.name, op.version))) {
        let log = &mut Log { place: label(op), changes };
        match old_newest.get(&op.name) {
            Some(before) if before.version < op.version && new_newest[&op.name].version == op.version => {
                warn_of_new_version(before, op, log);
            }
            _ => log.add(false, "the op was added"),
        }
    }
}

/// What each bare name means.
fn newest_ops(manifest: &Manifest) -> HashMap<&String, &OpSchema> {
    let mut ops = Vec::from_iter(&manifest.ops);
    ops.sort_by_key(|op| op.version);
    ops.into_iter().map(|op| (&op.name, op)).collect()
}

fn warn_of_new_version(old: &OpSchema, new: &OpSchema, log: &mut Log<'_>) {
    log.warn(format!("the version was added; callers that name no version now get it, not version {}", old.version));
    let mut changes = Vec::new();
    if !(old.trimmed || new.trimmed) {
        compare_ops(old, new, &mut Log { place: "for those callers".into(), changes: &mut changes });
    }
    changes.iter().filter(|change| change.breaking).for_each(|change| log.warn(change));
}

fn label(op: &OpSchema) -> String {
    if op.version == 1 { op.name.clone() } else { format!("{}@{}", op.name, op.version) }
}

fn compare_ops(old: &OpSchema, new: &OpSchema, log: &mut Log<'_>) {
    log.description(&old.description, &new.description);
    arguments::compare(old, new, log);
    params::compare(&old.params, &new.params, log);
    compare_kernels(old, new, log);
    log.value(old.backward.is_some(), "the backward op", old.backward.as_ref(), new.backward.as_ref());
    // Without these a framework takes a slower way to the same result.
    let [was_along, is_along] = [old, new].map(|op| Some(op.independent.join(", ")).filter(|axes| !axes.is_empty()));
    log.value(false, "independence along", was_along, is_along);
    log.value(false, "the dependent axis", old.dependent_axis.as_ref(), new.dependent_axis.as_ref());
    log.value(false, "the dependent axes in broadcasting", old.broadcasts, new.broadcasts);
    if old.autocast != new.autocast {
        let [was, is] = [old, new].map(|op| op.autocast.map_or("none", Autocast::name));
        log.warn(format!(
            "the autocast policy changed from {was} to {is}, so a call under autocast may give other dtypes"
        ));
    }
    log.flag(new.uncapturable, "refused in CUDA graphs", old.uncapturable, new.uncapturable);
    for hook in Hook::ALL {
        let verb = if *hook == Hook::Validate { "checked" } else { "inferred" };
        log.flag(false, &format!("{verb} by a {hook} hook"), old.hooks.contains(hook), new.hooks.contains(hook));
    }
    // No call to this host breaks, but the author should know.
    log.flag(false, "hidden from hosts of ABI 1.0", old.is_later(), new.is_later());
}

fn compare_kernels(old: &OpSchema, new: &OpSchema, log: &mut Log<'_>) {
    // Kernels are matched on the arguments that both sides have, so that a new argument does not remove them all.
    let shared: Vec<_> = old.inputs.iter().chain(&old.outputs).map(|arg| arg.name.as_str()).collect();
    let shared: Vec<_> = shared.into_iter().filter(|name| position(new, name).is_some()).collect();
    let [old_kernels, new_kernels] = [old, new].map(|op| {
        let places: Vec<_> = shared.iter().filter_map(|name| position(op, name)).collect();
        let key = |kernel: &KernelSchema| {
            let args = places.iter().filter_map(|&at| kernel.inputs.iter().chain(&kernel.outputs).nth(at));
            (kernel.device, args.map(|arg| (arg.dtype, arg.layout())).collect::<Vec<_>>())
        };
        op.kernels.iter().map(|kernel| (key(kernel), kernel)).collect::<Vec<_>>()
    });
    let [had, has] = [&old_kernels, &new_kernels].map(|kernels| {
        let mut usable_last: Vec<_> = kernels.iter().map(|(key, kernel)| (key, *kernel)).collect();
        usable_last.sort_by_key(|(_, kernel)| !kernel.trimmed);
        usable_last.into_iter().collect::<HashMap<_, _>>()
    });

    let allocates = |kernel: &KernelSchema| kernel.outputs.iter().any(|output| output.allocates);
    for (key, kernel) in old_kernels.iter().filter(|(_, kernel)| !kernel.trimmed) {
        let fate = match has.get(key) {
            None => "was removed",
            Some(now) if now.trimmed => "was trimmed",
            Some(now) if allocates(now) && !allocates(kernel) => "now sizes an output itself, which cannot be given",
            Some(_) => continue,
        };
        log.add(true, format!("kernel {} {fate}", old.describe_kernel(kernel)));
    }
    for (key, kernel) in new_kernels.iter().filter(|(_, kernel)| !kernel.trimmed) {
        let news = match had.get(key).filter(|before| !before.trimmed) {
            None => "was added",
            Some(before) if kernel.is_later() && !before.is_later() && !old.is_later() && !new.is_later() => {
                "is now hidden from hosts of ABI 1.0"
            }
            Some(_) => continue,
        };
        log.add(false, format!("kernel {} {news}", new.describe_kernel(kernel)));
    }
}

/// Where an argument stands among the inputs and then the outputs.
fn position(op: &OpSchema, name: &str) -> Option<usize> {
    op.inputs.iter().chain(&op.outputs).position(|arg| arg.name == name)
}
