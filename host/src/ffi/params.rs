//! Bound params in the form that crosses the boundary.

use std::collections::TryReserveError;

use opdock_abi::manifest::{ParamSchema, ParamType};
use opdock_abi::raw::{self, Payload};
use opdock_abi::{DType, Device, Value};

use crate::error::{Error, Result, error};

/// One `OpdockValue` for each param, and the memory that they point to.
#[derive(Default)]
pub(super) struct RawParams {
    values: Vec<raw::Value>,
    texts: Vec<Vec<u8>>,
    lists: Vec<Vec<raw::Value>>,
}

impl RawParams {
    /// `values` must have been accepted by `schemas`.
    pub(super) fn new(schemas: &[ParamSchema], values: &[Option<Value>]) -> Result<Self> {
        let mut params = Self { values: Vec::with_capacity(values.len()), ..Self::default() };
        for (schema, value) in schemas.iter().zip(values) {
            let encoded = match value {
                Some(value) => params.encode(schema, value),
                None => Ok(raw::Value { kind: raw::VALUE_NONE, length: 0, payload: Payload { integer: 0 } }),
            };
            params.values.push(encoded.map_err(|failure| failure.about("param", &schema.name))?);
        }
        Ok(params)
    }

    pub(super) fn as_ptr(&self) -> *const raw::Value {
        self.values.as_ptr()
    }

    fn encode(&mut self, schema: &ParamSchema, value: &Value) -> Result<raw::Value> {
        let unfit = || error!(Contract, "a value that was accepted as {} is not one", schema.ty);
        let mut length = 0;
        let (kind, payload) = match (value, schema.ty) {
            (Value::Bool(flag), _) => (raw::VALUE_BOOL, Payload { integer: (*flag).into() }),
            (Value::Int(number), ty) => match i64::try_from(*number) {
                Ok(integer) if !matches!(ty, ParamType::U32 | ParamType::U64) => (raw::VALUE_INT, Payload { integer }),
                _ => (raw::VALUE_UINT, Payload { unsigned_integer: u64::try_from(*number).map_err(|_| unfit())? }),
            },
            (Value::Float(real), _) => (raw::VALUE_FLOAT, Payload { real: *real }),
            (Value::String(name), ParamType::Choice) => {
                let position = schema.choices.iter().position(|choice| choice == name).ok_or_else(unfit)?;
                (raw::VALUE_INT, Payload { integer: position as i64 })
            }
            (Value::String(name), ParamType::DType) => {
                (raw::VALUE_DTYPE, Payload { dtype: name.parse::<DType>().map_err(|_| unfit())?.to_raw() })
            }
            (Value::String(name), ParamType::Device) => {
                (raw::VALUE_DEVICE, Payload { device: name.parse::<Device>().map_err(|_| unfit())?.to_raw() })
            }
            (Value::String(text), _) => {
                length = text.len();
                let mut bytes = room_for(length + 1)?;
                bytes.extend(text.bytes().chain([0]));
                (raw::VALUE_STRING, Payload { text: keep(bytes, &mut self.texts)? })
            }
            (Value::List(items), _) => {
                length = items.len();
                let mut encoded = room_for(length)?;
                for item in items {
                    encoded.push(self.encode(schema, item)?);
                }
                (raw::VALUE_LIST, Payload { items: keep(encoded, &mut self.lists)? })
            }
            _ => return Err(unfit()),
        };
        let length = length.try_into().map_err(|_| error!(Limit, "it is too long"))?;
        Ok(raw::Value { kind, length, payload })
    }
}

fn room_for<T>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(no_memory)?;
    Ok(values)
}

/// Gives the address of `values`, which stay there for as long as `owner` has them.
fn keep<T>(values: Vec<T>, owner: &mut Vec<Vec<T>>) -> Result<*const T> {
    let start = values.as_ptr();
    owner.try_reserve(1).map_err(no_memory)?;
    owner.push(values);
    Ok(start)
}

fn no_memory(_: TryReserveError) -> Error {
    error!(OutOfMemory, "cannot allocate the plugin's copy of it")
}
