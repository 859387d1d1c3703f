//! What an op declares for a framework's transforms: independent axes, autocast and the wiring of gradients.

use opdock_abi::DType::{self, BF16, F16, F32, F64, I64};
use opdock_abi::manifest::{BackwardSource, BackwardWiring, Independence, Manifest, OpSchema};
use serde_json::{Value as Json, json};

/// Gives the op one f32 kernel, unless it has some.
fn complete(mut op: Json) -> Json {
    let keys = |side: &str| vec![json!({"dtype": "f32"}); op[side].as_array().map_or(0, Vec::len)];
    let kernels = json!([{"inputs": keys("inputs"), "outputs": keys("outputs")}]);
    let fields = op.as_object_mut().unwrap();
    fields.entry("kernels").or_insert(kernels);
    fields.entry("name").or_insert(json!("op"));
    op
}

fn plugin(ops: &[Json]) -> Vec<u8> {
    let ops = Vec::from_iter(ops.iter().cloned().map(complete));
    let mutates = ops.iter().any(|op| op.to_string().contains("mutated"));
    let requires = Vec::from_iter(mutates.then_some("mutated_inputs"));
    json!({"manifest_version": 1, "name": "plugin", "requires": requires, "ops": ops}).to_string().into_bytes()
}

fn read(op: Json) -> OpSchema {
    Manifest::from_json(&plugin(&[op])).unwrap().ops.remove(0)
}

/// Each axis as a digit for each input, `>`, and one for each output. `-` is an argument that lacks it.
fn axes(op: &OpSchema, ranks: &[Option<usize>], axis: Option<i64>) -> (Vec<String>, Option<(String, Option<i64>)>) {
    let side =
        |axes: &[Option<usize>]| String::from_iter(axes.iter().map(|at| at.map_or("-".into(), |at| at.to_string())));
    let show = |axis: &opdock_abi::manifest::IndependentAxis| format!("{}>{}", side(&axis.inputs), side(&axis.outputs));
    let independence = Independence::new(op).unwrap();
    let new = independence.new_axis(ranks, axis).map(|(axis, param)| (show(&axis), param));
    (independence.axes(ranks, axis).iter().map(show).collect(), new)
}

#[test]
fn named_axes_and_those_of_the_ellipsis_are_found_in_each_argument() {
    let linear = read(json!({
        "inputs": [{"name": "x", "shape": "[..., k]"}, {"name": "w", "shape": "[n, k]"}],
        "outputs": [{"name": "y", "shape": "[..., n]", "summed": true}],
        "independent": ["...", "n", "k"],
    }));
    let (found, new) = axes(&linear, &[Some(3), Some(2)], None);
    assert_eq!(found, ["0->0", "1->1", "-0>2", "21>-"]);
    assert_eq!(new, Some(("0->0".into(), None)));
    assert_eq!(axes(&linear, &[Some(1), Some(2)], None).0, ["-0>0", "01>-"]);
}

#[test]
fn an_input_that_is_broadcast_is_needed_whole_and_its_gradient_is_a_sum() {
    let mut op = json!({
        "inputs": [{"name": "a"}, {"name": "b"}],
        "outputs": [{"name": "y"}, {"name": "grad_b", "shape_of": "b"}],
        "broadcasts": 1,
    });
    // [5, 1, 4, 3, 2] and [1, 1, 3, 2]
    let are_ones = [Some(vec![false, true, false, false, false]), Some(vec![true, true, false, false])];
    let axes = Independence::new(&read(op.clone())).unwrap().broadcast_axes(&are_ones);
    let found: Vec<_> = axes.iter().map(|axis| [&axis.inputs[..], &axis.outputs].concat()).collect();
    let expected =
        [[Some(0), None, Some(0), None], [Some(2), None, Some(2), None], [Some(3), Some(2), Some(3), Some(2)]];
    assert_eq!(found, expected);

    op["inputs"][1]["rank"] = json!(2);
    let refusal = Manifest::from_json(&plugin(&[op])).unwrap_err().to_string();
    assert!(refusal.contains("`b` can have no pattern or rank"), "{refusal}");
}

#[test]
fn the_axis_that_a_param_names_is_left_out_and_moves_for_a_batch() {
    let index_add = read(json!({
        "inputs": [{"name": "x"}, {"name": "index", "shape": "[n]"}, {"name": "src"}],
        "outputs": [{"name": "y", "shape_of": "x"}],
        "params": [{"name": "axis", "type": "i64"}],
        "independent": ["..."],
        "dependent_axis": "axis",
    }));
    let ranks = [Some(3), Some(1), Some(3)];
    for axis in [1, -2] {
        let (found, new) = axes(&index_add, &ranks, Some(axis));
        assert_eq!((found, new), (vec!["0-0>0".into(), "2-2>2".into()], Some(("0-0>0".into(), Some(2)))));
    }
    // A batch must not turn a call that is wrong, or one on a scalar, into a call along the batch.
    for (ranks, axis) in [(ranks, 3), (ranks, -4), ([Some(0), Some(1), Some(0)], -1), ([Some(3), Some(1), Some(2)], 0)]
    {
        assert_eq!(axes(&index_add, &ranks, Some(axis)), (vec![], None));
    }
}

#[test]
fn no_axis_is_added_to_an_op_that_declares_none_or_fixes_a_rank() {
    let op = |x, independent| read(json!({"inputs": [x], "outputs": [{"name": "y"}], "independent": independent}));
    assert_eq!(axes(&op(json!({"name": "x"}), json!([])), &[Some(2)], None), (vec![], None));
    let fixed = op(json!({"name": "x", "rank": 1}), json!(["..."]));
    assert_eq!(axes(&fixed, &[Some(1)], None), (vec!["0>0".into()], None));
}

#[test]
fn a_claim_of_independence_that_cannot_hold_is_refused() {
    let cases = [
        ("/independent/0", json!("q"), "independent along `q`: no input has that axis"),
        ("/independent/0", json!("size"), "that is a param"),
        ("/inputs/0/shape", json!("[n, n]"), "`x` has it twice"),
        ("/outputs/0/shape", json!("[n + 1]"), "`y` has it twice, or computes with it"),
        ("/outputs/0/shape", json!("[1]"), "`y` lacks that axis, and is not `summed`"),
        ("/outputs/0/shape", json!("[n, ?]"), "the size of `y` depends on the data"),
        ("/inputs/1/mutated", json!(true), "the mutated `w` lacks that axis"),
        ("/dependent_axis", json!("x"), "`x`, which is no integer param"),
        ("/dependent_axis", json!("size"), "`...` must be the whole of a pattern"),
        ("/inputs/0/summed", json!(true), "only an output"),
    ];
    for (place, value, expected) in cases {
        let mut op = json!({
            "inputs": [{"name": "x", "shape": "[n]", "summed": false}, {"name": "w", "shape": "[..., 2]", "mutated": false}],
            "outputs": [{"name": "y", "shape": "[n]"}],
            "params": [{"name": "size", "type": "i64"}],
            "independent": ["n"],
            "dependent_axis": null,
        });
        read(op.clone());
        *op.pointer_mut(place).unwrap() = value;
        let error = Manifest::from_json(&plugin(&[op])).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

/// `op(x, w, scale, index)`, where `w` has the dtype of `x`, and the last two have one dtype each.
fn cast(policy: Option<&str>, dtypes: &[&str], w: Json, given: [DType; 2]) -> [DType; 2] {
    let kernel = |dtype| json!({"inputs": [{"dtype": dtype}, {"dtype": dtype}, {"dtype": "f32"}, {"dtype": "i64"}]});
    let kernels = Vec::from_iter(dtypes.iter().map(kernel));
    let inputs = json!([{"name": "x"}, w, {"name": "scale"}, {"name": "index"}]);
    let op = read(json!({"inputs": inputs, "kernels": kernels, "autocast": policy}));
    let has_kernel = |cast: &[Option<DType>]| cast[0] == cast[1] && dtypes.contains(&cast[0].unwrap().name());
    let cast = op.autocast_dtypes(BF16, &[given[0], given[1], F32, I64].map(Some), has_kernel);
    assert_eq!(cast[2..], [Some(F32), Some(I64)]);
    [cast[0].unwrap(), cast[1].unwrap()]
}

#[test]
fn each_policy_picks_its_dtype_where_a_kernel_takes_it() {
    let (all, wide) = (&["f32", "f64", "f16", "bf16"][..], &["f32", "f64"][..]);
    for (policy, dtypes, given, expected) in [
        (Some("lower"), all, [F32, F16], [BF16, BF16]),
        (Some("lower"), all, [F64, F64], [F64, F64]),
        (Some("lower"), all, [F64, BF16], [F64, BF16]),
        (Some("lower"), wide, [BF16, F32], [F32, F32]),
        (Some("f32"), all, [BF16, BF16], [F32, F32]),
        (Some("widest"), all, [BF16, BF16], [BF16, BF16]),
        (Some("widest"), all, [BF16, F16], [F32, F32]),
        (None, all, [F16, F16], [F16, F16]),
        (None, all, [BF16, F32], [F32, F32]),
        (None, wide, [BF16, BF16], [F32, F32]),
    ] {
        assert_eq!(
            cast(policy, dtypes, json!({"name": "w", "dtype_of": "x"}), given),
            expected,
            "{policy:?} {given:?}"
        );
    }
}

#[test]
fn what_cannot_be_cast_leads_the_inputs_that_share_its_dtype() {
    for flag in ["mutated", "never_cast"] {
        for policy in [Some("lower"), Some("f32"), Some("widest"), None] {
            let w = json!({"name": "w", "dtype_of": "x", flag: true});
            assert_eq!(cast(policy, &["f32", "f16", "bf16"], w, [F32, F16]), [F16, F16]);
        }
    }
}

/// Softmax's backward op and that op's own, in which `grad_y` would be both an input and an output.
fn second_order() -> [Json; 2] {
    let first = json!({
        "inputs": [{"name": "grad_y"}, {"name": "y", "derived": false}],
        "outputs": [{"name": "grad_x"}],
        "backward": "second",
    });
    let second = json!({
        "name": "second",
        "inputs": [{"name": "u", "gradient_of": "grad_x"}, {"name": "grad_y"}, {"name": "p", "value_of": "y"}],
        "outputs": [{"name": "d_y", "gradient_of": "y", "optional": true}, {"name": "grad_grad_y", "optional": true}],
    });
    [first, second]
}

#[test]
fn explicit_wiring_overrides_names_and_is_kept_from_older_hosts() {
    let json = plugin(&second_order());
    let manifest = Manifest::from_json(&json).unwrap();
    let wiring = BackwardWiring::new(&manifest.ops[0], &manifest.ops[1]).unwrap();
    assert_eq!(wiring.sources, [BackwardSource::Gradient(0), BackwardSource::Input(0), BackwardSource::Input(1)]);
    assert_eq!(wiring.targets, [1, 0]);

    assert!(Manifest::from_export(&json).unwrap_err().to_string().contains("belongs in `later_backward`"));
    let exported = manifest.clone().into_export().unwrap();
    let seen: Json = serde_json::from_str(&exported).unwrap();
    assert_eq!((&seen["ops"][0]["backward"], &seen["ops"][1]["name"]), (&Json::Null, &json!("second")));
    assert_eq!(Manifest::from_export(exported.as_bytes()).unwrap().manifest, manifest);
}

#[test]
fn each_mistake_in_wiring_is_named() {
    for (place, value, expected) in [
        ("/1/inputs/0/gradient_of", json!("y"), "input `u` is the gradient of `y`, which is no forward output"),
        ("/1/inputs/2/value_of", json!("z"), "input `p` is the value of `z`, which is no forward argument"),
        ("/1/outputs/0/gradient_of", json!("grad_x"), "`d_y` is the gradient of `grad_x`, which is no forward input"),
        ("/1/outputs/0/gradient_of", json!("grad_y"), "two outputs are the gradient of `grad_y`"),
        ("/0/inputs/1/derived", json!(true), "`d_y` is the gradient of a derived input"),
    ] {
        let mut ops = json!(second_order());
        *ops.pointer_mut(place).unwrap() = value;
        let error = Manifest::from_json(&plugin(ops.as_array().unwrap())).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_example_must_fit_its_op() {
    let with = |example: Json| {
        let op = json!({
            "inputs": [{"name": "x", "shape": "[n, groups]"}],
            "outputs": [{"name": "y"}],
            "params": [{"name": "groups", "type": "i64", "min": 1}],
            "examples": [example],
        });
        Manifest::from_json(&plugin(&[op])).map_err(|error| error.to_string())
    };
    let sound = json!({"sizes": {"n": 3}, "params": {"groups": 2}, "inputs": {"x": {"range": [0, 0.5]}}});
    assert_eq!(serde_json::to_value(&with(sound.clone()).unwrap().ops[0].examples[0]).unwrap(), sound);
    for (example, cause) in [
        (json!({"sizes": {"m": 3}}), "example 1: no input's pattern has the size `m`"),
        (json!({"sizes": {"groups": 3}}), "is a param"),
        (json!({"params": {"groups": 0}}), "at least 1"),
        (json!({"params": {"other": 0}}), "no param `other`"),
        (json!({"inputs": {"y": {}}}), "no input `y`"),
        (json!({"inputs": {"x": {"shapes": []}}}), "cannot be absent"),
        (json!({"inputs": {"x": {"shapes": [[1], [2]]}}}), "no list"),
        (json!({"inputs": {"x": {"values": ["a"]}}}), "must be numbers"),
        (json!({"inputs": {"x": {"range": [1, 1]}}}), "the lower one first"),
    ] {
        let error = with(example).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
