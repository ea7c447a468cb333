//! Reads numbers and booleans as pydantic does, which vLLM and SGLang validate with.
//!
//! Some clients have only floats, and others fill a template of strings, so `2.0` and `"2"` are both 2.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// A float above this may have lost digits of the number that was written.
const LARGEST_EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// An error quotes a string of the wrong type, and escaping can make it six times longer, so only this much of it is
/// passed on.
const QUOTED_BYTES: usize = 100;

pub fn whole_number(value: f64) -> Option<i64> {
    (value.fract() == 0.0 && value.abs() < LARGEST_EXACT).then_some(value as i64)
}

/// Wraps a deserializer, and in turn each visitor, seed and container below it.
pub struct Lenient<T>(pub T);

/// Defines methods that ask for a value of any type, and convert it to the wanted type.
macro_rules! convert {
    ($wanted:ident: $($method:ident $(($($kind:ty),+))?),+) => {$(
        fn $method<V: Visitor<'de>>(self, $($(_: $kind,)+)? visitor: V) -> Result<V::Value, D::Error> {
            self.0.deserialize_any(Converting(WantedType::$wanted, visitor))
        }
    )+};
}

/// Defines methods that pass the call on, with the visitor wrapped by `$wrap`.
macro_rules! forward {
    ($wrap:path: $($method:ident($($name:ident: $kind:ty),*)),+) => {$(
        fn $method<V: Visitor<'de>>(self, $($name: $kind,)* visitor: V) -> Result<V::Value, D::Error> {
            self.0.$method($($name,)* $wrap(visitor))
        }
    )+};
}

type Names = &'static [&'static str];

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Lenient<D> {
    type Error = D::Error;

    convert!(Boolean: deserialize_bool);
    convert!(Number: deserialize_f32, deserialize_f64);
    convert!(Whole: deserialize_i8, deserialize_i16, deserialize_i32, deserialize_i64, deserialize_i128);
    convert!(Whole: deserialize_u8, deserialize_u16, deserialize_u32, deserialize_u64, deserialize_u128);
    convert!(Container: deserialize_seq, deserialize_map, deserialize_struct(&'static str, Names));
    forward! {
        Lenient: deserialize_any(), deserialize_option(), deserialize_tuple(length: usize),
        deserialize_tuple_struct(name: &'static str, length: usize)
    }
    forward! {
        std::convert::identity: deserialize_char(), deserialize_str(), deserialize_string(), deserialize_bytes(),
        deserialize_byte_buf(), deserialize_unit(), deserialize_identifier(), deserialize_ignored_any(),
        deserialize_unit_struct(name: &'static str), deserialize_newtype_struct(name: &'static str),
        deserialize_enum(name: &'static str, variants: Names)
    }
}

macro_rules! forward_visits {
    ($($method:ident($($name:ident: $kind:ty)?)),+) => {$(
        fn $method<E: Error>(self, $($name: $kind)?) -> Result<V::Value, E> {
            self.0.$method($($name)?)
        }
    )+};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Lenient<V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.expecting(formatter)
    }

    forward_visits! {
        visit_bool(value: bool), visit_i64(value: i64), visit_u64(value: u64), visit_f64(value: f64),
        visit_str(text: &str), visit_borrowed_str(text: &'de str), visit_none(), visit_unit()
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<V::Value, D::Error> {
        self.0.visit_some(Lenient(deserializer))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(Lenient(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Lenient(fields))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Lenient<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Lenient(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Lenient<A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_element_seed(Lenient(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Lenient<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.0.next_key_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(Lenient(seed))
    }
}

#[derive(Clone, Copy)]
enum WantedType {
    Boolean,
    Whole,
    Number,
    Container,
}

/// Converts a value to the visitor's type if nothing is lost. Otherwise it passes the value as it came, for the visitor
/// to refuse.
struct Converting<V>(WantedType, V);

impl<'de, V: Visitor<'de>> Visitor<'de> for Converting<V> {
    type Value = V::Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.1.expecting(formatter)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<V::Value, E> {
        self.1.visit_bool(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<V::Value, E> {
        self.1.visit_i64(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<V::Value, E> {
        match (self.0, value) {
            (WantedType::Boolean, 0 | 1) => self.1.visit_bool(value == 1),
            _ => self.1.visit_u64(value),
        }
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<V::Value, E> {
        match (self.0, whole_number(value)) {
            (WantedType::Whole, Some(whole)) => self.1.visit_i64(whole),
            _ => self.1.visit_f64(value),
        }
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<V::Value, E> {
        let is = |word: &str| text.eq_ignore_ascii_case(word);
        let quoted = &text[..text.floor_char_boundary(QUOTED_BYTES)];
        match self.0 {
            WantedType::Container => self.1.visit_str(quoted),
            WantedType::Boolean if is("true") || is("false") => self.1.visit_bool(is("true")),
            _ if let Ok(value) = text.parse() => self.visit_u64(value),
            _ if let Ok(value) = text.parse() => self.visit_i64(value),
            _ if let Ok(value) = text.parse() => self.visit_f64(value),
            _ => self.1.visit_str(quoted),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.1.visit_seq(Lenient(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<V::Value, A::Error> {
        self.1.visit_map(Lenient(fields))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;
    use crate::json::OneOrMany;

    fn read<T: DeserializeOwned>(text: &str) -> Option<T> {
        T::deserialize(Lenient(&mut serde_json::Deserializer::from_str(text))).ok()
    }

    #[test]
    fn a_value_is_converted_only_if_nothing_is_lost() {
        assert_eq!(read(r#"[2, 2.0, 2e0, "2", "2.0", -0.0]"#), Some(vec![2_u32, 2, 2, 2, 2, 0]));
        assert_eq!(read(r#"[-1.0, "-1", "18446744073709551615"]"#), Some(vec![-1, -1, i128::from(u64::MAX)]));
        assert_eq!(read(r#"{"7": "0.5", "8": 1}"#), Some(BTreeMap::from([(7_u32, 0.5_f32), (8, 1.0)])));
        assert_eq!(read(r#"["True", "false", 1, "0"]"#), Some(vec![true, false, true, false]));
        assert_eq!(read::<OneOrMany<u32>>("3.0").unwrap().as_slice(), [3]);
        for lossy in ["2.5", "-1.0", "4294967296.0", r#""""#, r#""two""#, r#""nan""#, "true", "[2]", "null"] {
            assert_eq!(read::<u32>(lossy), None, "{lossy}");
        }
        assert_eq!(read::<i128>("9007199254740993.0"), None);
        assert_eq!(read::<bool>("2"), None);
        assert_eq!(read::<String>("2"), None);
    }

    #[test]
    fn free_form_values_stay_as_they_were_written() {
        assert_eq!(read::<Value>(r#"{"a": ["2", 2.0, "true"]}"#), Some(json!({ "a": ["2", 2.0, "true"] })));
    }
}
