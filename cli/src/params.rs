//! Params as they are written on the command line.

use anyhow::Context;
use opdock_cli::scalar::parse_float;
use opdock_host::{
    BoundOp, Op, Result, Value,
    manifest::{ParamSchema, ParamType},
};

/// Reads each value by the type that the schema gives it. `defaults` stand in for those that are not given.
///
/// Text that does not fit stays a string, for the host to refuse in its usual words.
pub fn bind(op: &Op, texts: &[(&str, &str)], defaults: &[(String, Value)]) -> Result<BoundOp> {
    // A trimmed op has no params to look up, and binding says why.
    let texts = if op.schema().trimmed { &[] } else { texts };
    let params = texts.iter().map(|&(name, text)| Ok((name, value(&op.schema().params[op.param_index(name)?], text))));
    let defaults = defaults.iter().filter(|(name, _)| texts.iter().all(|(given, _)| given != name));
    let defaults = defaults.map(|(name, value)| Ok((name.as_str(), value.clone())));
    op.bind(params.chain(defaults).collect::<Result<Vec<_>>>()?)
}

/// One param, checked without any of the plugin's code.
pub fn read(op: &Op, name: &str, text: &str) -> anyhow::Result<Value> {
    let param = &op.schema().params[op.param_index(name)?];
    param.accept(value(param, text)).with_context(|| format!("{op}: param `{name}`"))
}

fn value(param: &ParamSchema, text: &str) -> Value {
    if !param.list {
        return item(param.ty, text);
    }
    // `inspect` shows lists in brackets, so they are taken back that way.
    let bracketed = text.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    match if param.ty == ParamType::String { text } else { bracketed.unwrap_or(text) } {
        "" => Value::List(Vec::new()),
        items => Value::List(items.split(',').map(|text| item(param.ty, text)).collect()),
    }
}

fn item(ty: ParamType, text: &str) -> Value {
    let word = text.trim();
    let parsed = match ty {
        ParamType::Bool => match word.to_ascii_lowercase().as_str() {
            "true" | "1" => Some(true.into()),
            "false" | "0" => Some(false.into()),
            _ => None,
        },
        ParamType::F32 | ParamType::F64 => parse_float(word).map(Value::Float),
        ParamType::DType | ParamType::Device => Some(word.into()),
        _ if ty.is_numeric() => word.parse().ok().map(Value::Int).or_else(|| parse_float(word).map(Value::Float)),
        _ => None,
    };
    parsed.unwrap_or_else(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(ty: ParamType, list: bool, text: &str) -> Option<Value> {
        let mut param = ParamSchema::default();
        (param.ty, param.list) = (ty, list);
        param.accept(value(&param, text)).ok()
    }

    #[test]
    fn values_arrive_exactly() {
        assert_eq!(read(ParamType::I64, false, "9007199254740993"), Some(((1_i64 << 53) + 1).into()));
        assert_eq!(read(ParamType::Scalar, false, "18446744073709551615"), Some(u64::MAX.into()));
        assert_eq!(read(ParamType::Scalar, false, "2.0"), Some(2.0.into()));
        assert_eq!(read(ParamType::F64, false, "0.1"), Some(0.1.into()));
        assert_eq!(read(ParamType::F64, false, "-0"), Some((-0.0).into()));
        assert_eq!(read(ParamType::F32, false, "-inf"), Some(f64::NEG_INFINITY.into()));
        assert_eq!(read(ParamType::Bool, false, "False"), Some(false.into()));
        for text in ["", " größe ", "12", "a,b=c"] {
            assert_eq!(read(ParamType::String, false, text), Some(text.into()));
        }
    }

    #[test]
    fn lists_are_split_at_commas() {
        assert_eq!(read(ParamType::I64, true, "1, -2,3"), Some([1, -2, 3].into()));
        assert_eq!(read(ParamType::I64, true, "[4]"), Some([4].into()));
        assert_eq!(read(ParamType::I64, true, ""), Some(Value::List(Vec::new())));
        assert_eq!(read(ParamType::I64, true, "[]"), Some(Value::List(Vec::new())));
        assert_eq!(read(ParamType::String, true, "[a],,b"), Some(["[a]", "", "b"].into()));
    }

    #[test]
    fn text_that_does_not_fit_is_refused() {
        for (ty, text) in [
            (ParamType::I64, "2.5"),
            (ParamType::I64, ""),
            (ParamType::I32, "1099511627776"),
            (ParamType::F64, "1e999"),
            (ParamType::F64, "1,5"),
            (ParamType::Bool, "maybe"),
        ] {
            assert_eq!(read(ty, false, text), None, "{text} as {ty}");
        }
        assert_eq!(read(ParamType::I64, true, "1,,2"), None);
    }
}
