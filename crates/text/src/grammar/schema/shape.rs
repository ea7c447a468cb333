//! A shape is a set of JSON values of one type, with no alternatives at its own level.

use serde_json::Value;

use super::terms::{ANYTHING, JsonType, Name, PatternId, RuleId};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum ValueShape {
    /// One value, which is not an array or an object.
    Constant(Value),
    Number(NumberShape),
    Text(TextShape),
    List(ListShape),
    Object(ObjectShape),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Bound {
    pub value: f64,
    pub exclusive: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct NumberShape {
    pub integer: bool,
    pub minimum: Option<Bound>,
    pub maximum: Option<Bound>,
    pub multiples: Vec<f64>,
}

/// Equality is total here, since JSON has no NaN.
impl Eq for NumberShape {}

impl std::hash::Hash for NumberShape {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        [self.minimum, self.maximum].map(|bound| bound.map(|bound| bound.value as i64)).hash(state);
    }
}

/// A range of lengths, with both ends included.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SizeRange {
    pub min: usize,
    pub max: usize,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct TextShape {
    pub size: SizeRange,
    /// Each pattern, and whether it must match or must not.
    pub patterns: Vec<(PatternId, bool)>,
    pub formats: Vec<&'static str>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ListShape {
    pub size: SizeRange,
    pub first: Vec<RuleId>,
    pub rest: RuleId,
    /// The rule that forbids equal items.
    pub unique: Option<RuleId>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ObjectShape {
    pub size: SizeRange,
    pub keys: Vec<ObjectKey>,
    /// The `Members` rules, which decide about any other key.
    pub members: Vec<RuleId>,
    pub names: RuleId,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ObjectKey {
    pub name: Name,
    pub value: RuleId,
    pub required: bool,
    /// Whether some `properties` list the key, and so fix its place in the order.
    pub placed: bool,
}

impl ValueShape {
    pub fn all() -> Vec<Self> {
        vec![
            Self::Constant(Value::Null),
            Self::Constant(true.into()),
            Self::Constant(false.into()),
            Self::Number(NumberShape::default()),
            Self::Text(TextShape::default()),
            Self::List(ListShape { size: SizeRange::default(), first: Vec::new(), rest: ANYTHING, unique: None }),
            Self::Object(ObjectShape {
                size: SizeRange::default(),
                keys: Vec::new(),
                members: Vec::new(),
                names: ANYTHING,
            }),
        ]
    }

    /// The type of its values. Integers count as numbers.
    pub fn json_type(&self) -> JsonType {
        match self {
            Self::Constant(Value::Null) => JsonType::Null,
            Self::Constant(Value::Bool(_)) => JsonType::Boolean,
            Self::Constant(Value::Number(_)) | Self::Number(_) => JsonType::Number,
            Self::Constant(_) | Self::Text(_) => JsonType::String,
            Self::List(_) => JsonType::Array,
            Self::Object(_) => JsonType::Object,
        }
    }

    /// Whether all of its values have one of the types.
    pub fn is_among(&self, types: &[JsonType]) -> bool {
        let integer = match self {
            Self::Constant(value) => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            Self::Number(number) => number.integer,
            _ => false,
        };
        types.contains(&self.json_type()) || integer && types.contains(&JsonType::Integer)
    }

    /// What copying or comparing it costs.
    pub fn weight(&self) -> usize {
        1 + match self {
            Self::Constant(Value::String(text)) => text.len() / 64,
            Self::List(list) => list.first.len(),
            Self::Object(object) => object.keys.len() + object.members.len(),
            _ => 0,
        }
    }
}

impl Bound {
    /// The bound of the numbers on its other side.
    pub fn opposite(self) -> Self {
        Self { exclusive: !self.exclusive, ..self }
    }

    pub fn is_below(self, number: f64) -> bool {
        self.value < number || self.value == number && !self.exclusive
    }

    pub fn is_above(self, number: f64) -> bool {
        self.value > number || self.value == number && !self.exclusive
    }
}

pub fn is_multiple(number: f64, of: f64) -> bool {
    // Decimal fractions are not exact in binary.
    let times = number / of;
    (times - times.round()).abs() <= times.abs() * 4.0 * f64::EPSILON
}

impl NumberShape {
    pub fn above(mut self, bound: Bound) -> Option<Self> {
        if self.minimum.is_none_or(|old| old.is_below(bound.value)) {
            self.minimum = Some(bound);
        }
        self.unless_empty()
    }

    pub fn below(mut self, bound: Bound) -> Option<Self> {
        if self.maximum.is_none_or(|old| old.is_above(bound.value)) {
            self.maximum = Some(bound);
        }
        self.unless_empty()
    }

    pub fn unless_empty(self) -> Option<Self> {
        let (Some(low), Some(high)) = (self.minimum, self.maximum) else { return Some(self) };
        let inhabited = if self.integer {
            high.is_above(if low.exclusive { low.value.floor() + 1.0 } else { low.value.ceil() })
        } else {
            low.is_below(high.value) && high.is_above(low.value)
        };
        inhabited.then_some(self)
    }

    pub fn contains(&self, number: f64) -> bool {
        (!self.integer || number.fract() == 0.0)
            && self.minimum.is_none_or(|bound| bound.is_below(number))
            && self.maximum.is_none_or(|bound| bound.is_above(number))
            && self.multiples.iter().all(|&of| is_multiple(number, of))
    }
}

impl Default for SizeRange {
    fn default() -> Self {
        Self::at_least(0)
    }
}

impl SizeRange {
    pub fn at_least(min: usize) -> Self {
        Self { min, max: usize::MAX }
    }

    pub fn at_most(max: usize) -> Self {
        Self { min: 0, max }
    }

    pub fn limit(self) -> Option<usize> {
        (self.max != usize::MAX).then_some(self.max)
    }

    pub fn contains(self, count: usize) -> bool {
        (self.min..=self.max).contains(&count)
    }

    pub fn within(self, other: Self) -> Option<Self> {
        let (min, max) = (self.min.max(other.min), self.max.min(other.max));
        (min <= max).then_some(Self { min, max })
    }

    pub fn outside(self) -> impl Iterator<Item = Self> {
        let fewer = self.min.checked_sub(1).map(Self::at_most);
        fewer.into_iter().chain(self.max.checked_add(1).map(Self::at_least))
    }
}

impl ListShape {
    pub fn item(&self, index: usize) -> RuleId {
        self.first.get(index).copied().unwrap_or(self.rest)
    }

    /// Gives each of the first `count` items a rule of its own.
    pub fn spell_out(&mut self, count: usize) {
        self.first.resize(count.max(self.first.len()), self.rest);
    }
}

impl ObjectShape {
    pub fn position(&self, name: &str) -> Option<usize> {
        self.keys.iter().position(|key| *key.name == *name)
    }

    pub fn required(&self) -> usize {
        self.keys.iter().filter(|key| key.required).count()
    }
}

pub fn is_same(first: &Value, second: &Value) -> bool {
    first == second || (first.is_f64() || second.is_f64()) && first.as_f64() == second.as_f64()
}

/// Whether llguidance can combine these `multipleOf` values. It multiplies them in 32 bits, after shifting all of them
/// by the most decimals that one has.
pub fn have_a_small_product(multiples: &[f64]) -> bool {
    let decimals =
        multiples.iter().map(|of| of.to_string().split_once('.').map_or(0, |(_, digits)| digits.len())).max();
    let shift = 10_f64.powi(decimals.unwrap_or(0) as i32);
    multiples.len() < 2 || multiples.iter().map(|of| of * shift).product::<f64>() <= f64::from(u32::MAX)
}

/// The stretches that are left of a range when the values are taken out.
pub fn between(number: NumberShape, values: &[Value]) -> Vec<NumberShape> {
    let mut holes: Vec<f64> = values.iter().filter_map(Value::as_f64).filter(|&hole| number.contains(hole)).collect();
    holes.sort_by(f64::total_cmp);
    let (mut stretches, mut rest) = (Vec::new(), Some(number));
    for value in holes {
        let hole = Bound { value, exclusive: true };
        stretches.extend(rest.clone().and_then(|rest| rest.below(hole)));
        rest = rest.and_then(|rest| rest.above(hole));
    }
    stretches.extend(rest);
    stretches
}
