//! A JSON field that takes one value or a list.

use std::fmt;
use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

use super::lenient::Lenient;

/// One value, or a list of them.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline)]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn as_slice(&self) -> &[T] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::Many(values) => values,
        }
    }

    pub fn each_ref(&self) -> OneOrMany<&T> {
        match self {
            Self::One(value) => OneOrMany::One(value),
            Self::Many(values) => OneOrMany::Many(values.iter().collect()),
        }
    }

    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> OneOrMany<U> {
        let Ok(converted) = self.try_map(|value| Ok::<_, std::convert::Infallible>(convert(value)));
        converted
    }

    pub fn try_map<U, E>(self, mut convert: impl FnMut(T) -> Result<U, E>) -> Result<OneOrMany<U>, E> {
        match self {
            Self::One(value) => convert(value).map(OneOrMany::One),
            Self::Many(values) => values.into_iter().map(convert).collect::<Result<_, _>>().map(OneOrMany::Many),
        }
    }

    pub fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(value) => vec![value],
            Self::Many(values) => values,
        }
    }
}

// Unlike an untagged enum, this buffers nothing and reports `T`'s own error.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        macro_rules! forward_scalars {
            ($($visit:ident: $scalar:ty),*) => {$(
                fn $visit<E: Error>(self, value: $scalar) -> Result<Self::Value, E> {
                    // This goes through a `Value`, because serde's own scalar deserializers cannot fill an `Option`.
                    T::deserialize(Lenient(serde_json::Value::from(value))).map(OneOrMany::One).map_err(E::custom)
                }
            )*};
        }

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = OneOrMany<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a value or a list of values")
            }

            forward_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(OneOrMany::One)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(OneOrMany::Many)
            }
        }

        deserializer.deserialize_any(Either(PhantomData))
    }
}
