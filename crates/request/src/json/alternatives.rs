//! The field that says how many of the likeliest tokens to list at each position.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

const EXPECTED: &str = "expected a count, or -1 for the whole vocabulary";

/// A count, or -1 for the whole vocabulary.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
pub struct Alternatives(pub u32);

impl Alternatives {
    /// Stands for the whole vocabulary, since workers cut a count down to their vocabulary's size.
    pub const ALL: u32 = u32::MAX;
}

impl TryFrom<i64> for Alternatives {
    type Error = &'static str;

    fn try_from(count: i64) -> Result<Self, Self::Error> {
        if count == -1 { Ok(Self(Self::ALL)) } else { u32::try_from(count).map(Self).map_err(|_| EXPECTED) }
    }
}

impl FromStr for Alternatives {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<i64>().map_err(|_| EXPECTED)?.try_into()
    }
}
