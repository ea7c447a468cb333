//! Puts an object's keys in llguidance's terms: patterns must not overlap, and optional keys cannot be counted.

use llguidance::derivre::RegexAst;

use super::rule::Rule;
use super::shape::{ObjectKey, ObjectShape, SizeRange, TextShape, ValueShape};
use super::solver::{MAX_SHAPES, Solver};
use super::terms::{ANYTHING, NOTHING, RuleId};
use crate::Result;

/// The pattern that is found in every key.
pub const ANY_KEY: &str = "^";
const MAX_REGIONS: usize = 64;
/// Keys that the schema merely tolerates are not worth a longer pattern. Answers then go without them.
const MAX_UNDECLARED_PATTERN_BYTES: usize = 2 << 10;
const TOO_COMPLEX: &str = "the patterns of its keys are too complex to be enforced together";
/// Under `maxProperties`, each choice of up to this many optional keys gets its own count of other keys.
const MAX_COUNTED_KEYS: usize = 5;

#[derive(Clone)]
pub struct ObjectForm {
    /// The number of keys. It is limited only where all the listed keys are required.
    pub size: SizeRange,
    pub keys: Vec<ObjectKey>,
    /// The patterns for any other keys, of which no two overlap, each with the rule for its values.
    pub others: Vec<(String, RuleId)>,
}

/// A set of keys whose values must all satisfy one rule.
#[derive(Clone)]
struct KeyRegion {
    names: TextShape,
    value: RuleId,
    /// Whether one of the `patternProperties` of the `Members` being applied matches these keys.
    matched: bool,
}

impl KeyRegion {
    /// Whether the schema says nothing of these keys.
    fn is_undeclared(&self) -> bool {
        self.value == ANYTHING && self.names.patterns.iter().all(|&(_, matching)| !matching)
    }
}

pub fn object_forms(solver: &mut Solver, object: &ObjectShape, id: RuleId) -> Result<Vec<ObjectForm>> {
    let mut others: Vec<(String, RuleId)> = Vec::new();
    let mut regions = regions(solver, object, id)?;
    regions.sort_by_key(KeyRegion::is_undeclared);
    for region in regions {
        let pattern = if solver.is_empty(region.value)? { None } else { key_pattern(solver, &region, object, id)? };
        let Some(pattern) = pattern else { continue };
        let is_too_long = region.is_undeclared() && pattern.len() > MAX_UNDECLARED_PATTERN_BYTES;
        if !is_too_long && others.iter().all(|(other, _)| solver.rules.patterns.are_plainly_apart(other, &pattern)) {
            others.push((pattern, region.value));
        } else if !region.is_undeclared() {
            return Err(solver.rules.refusal(id, TOO_COMPLEX));
        }
        solver.spend(1, id)?;
    }
    counted(solver, ObjectForm { size: object.size, keys: object.keys.clone(), others }, id)
}

fn regions(solver: &mut Solver, object: &ObjectShape, id: RuleId) -> Result<Vec<KeyRegion>> {
    let texts = solver.each([ValueShape::Text(TextShape::default())], object.names, Solver::keep)?;
    let mut texts =
        texts.into_iter().filter_map(|shape| if let ValueShape::Text(it) = shape { Some(it) } else { None });
    let mut regions = Vec::from_iter(texts.next().map(|names| KeyRegion { names, value: ANYTHING, matched: false }));
    if texts.next().is_some() || regions.iter().any(|region| !region.names.formats.is_empty()) {
        return Err(solver.rules.refusal(object.names, "these alternatives or formats cannot be enforced for keys"));
    }
    for &members in &object.members {
        let Rule::Members(members) = &*solver.rules.get(members) else { continue };
        for &(pattern, value) in &members.patterns {
            for region in std::mem::take(&mut regions) {
                let inside = solver.rules.patterns.narrow(region.names.clone(), pattern, true);
                let value = solver.rules.both(region.value, value);
                regions.extend(inside.map(|names| KeyRegion { names, value, matched: true }));
                let outside = solver.rules.patterns.narrow(region.names.clone(), pattern, false);
                regions.extend(outside.map(|names| KeyRegion { names, ..region }));
                solver.spend(1, id)?;
            }
            if regions.len() > MAX_REGIONS {
                return Err(solver.rules.refusal(id, "`patternProperties` has too many patterns that overlap"));
            }
        }
        for region in &mut regions {
            if !std::mem::take(&mut region.matched) {
                region.value = solver.rules.both(region.value, members.others);
            }
        }
        regions.retain(|region| region.value != NOTHING);
    }
    Ok(regions)
}

/// The pattern for a region's keys. Returns `None` if all of them are listed keys, since a comma would then lead
/// nowhere.
fn key_pattern(solver: &mut Solver, region: &KeyRegion, object: &ObjectShape, id: RuleId) -> Result<Option<String>> {
    let is_everything = region.names == TextShape::default();
    if is_everything && (object.keys.is_empty() || region.value == ANYTHING) {
        return Ok(Some(ANY_KEY.into()));
    }
    let mut names = region.names.clone();
    for index in (0..names.patterns.len()).rev() {
        let (pattern, matching) = names.patterns.remove(index);
        let beyond =
            RegexAst::And(vec![solver.rules.patterns.of(&names), solver.rules.patterns.side(pattern, !matching)]);
        if !solver.rules.patterns.is_empty(&beyond) {
            names.patterns.insert(index, (pattern, matching));
        }
        solver.spend(1, id)?;
    }
    let patterns = &mut solver.rules.patterns;
    let mut is_inside = |name: &str| names.patterns.iter().all(|&(id, side)| patterns.matches(id, name) == side);
    let listed: Vec<&str> = object.keys.iter().map(|key| &*key.name).filter(|name| is_inside(name)).collect();
    let mut unlisted = names.clone();
    if !listed.is_empty() {
        unlisted.patterns.push((patterns.listing(listed.into_iter()), false));
    }
    let (whole, unlisted) = (patterns.of(&names), patterns.of(&unlisted));
    if patterns.is_empty(&unlisted) {
        return Ok(None);
    }
    // llguidance leaves the listed keys out by itself, but holds their values to the pattern's rule as well.
    let is_harmless = region.value == ANYTHING;
    let is_implied = object.members.len() == 1 && region.names.patterns.iter().any(|&(_, matching)| matching);
    let written = match patterns.write(if is_harmless { &whole } else { &unlisted }) {
        None if is_implied => patterns.write(&whole),
        written => written,
    };
    if written.is_none() && !region.is_undeclared() {
        return Err(solver.rules.refusal(id, TOO_COMPLEX));
    }
    Ok(written)
}

/// Decides one optional key after another, until the number of keys no longer depends on the rest.
fn counted(solver: &mut Solver, form: ObjectForm, id: RuleId) -> Result<Vec<ObjectForm>> {
    let (mut forms, mut pending, mut needs_distinct_keys) = (Vec::new(), vec![form], false);
    while let Some(mut form) = pending.pop() {
        solver.spend(1 + 2 * form.keys.len(), id)?;
        let required = form.keys.iter().filter(|key| key.required).count();
        let optional: Vec<usize> =
            (0..form.keys.len()).filter(|&at| !form.keys[at].required && form.keys[at].value != NOTHING).collect();
        let all_fit = required + optional.len() <= form.size.max;
        if required == form.size.max || form.size.limit().is_some() && all_fit && optional.len() > MAX_COUNTED_KEYS {
            form.others.clear();
        }
        let max = if all_fit && form.others.is_empty() { usize::MAX } else { form.size.max };
        form.size = SizeRange { min: if required < form.size.min { form.size.min } else { 0 }, max };
        if required == form.size.max {
            for &at in &optional {
                form.keys[at].value = NOTHING;
            }
            forms.push(ObjectForm { size: SizeRange::default(), ..form });
        } else if form.others.is_empty() && required + optional.len() < form.size.min {
            continue;
        } else if let Some(&first) = optional.first()
            && form.size != SizeRange::default()
        {
            let mut absent = form.clone();
            (absent.keys[first].value, form.keys[first].required) = (NOTHING, true);
            pending.extend([absent, form]);
        } else if form.size.min > required + 1 {
            // Nothing keeps a model from writing one key twice.
            needs_distinct_keys = true;
        } else {
            forms.push(form);
        }
        if forms.len() > MAX_SHAPES {
            return Err(solver.rules.refusal(id, "there are too many optional keys to count them"));
        }
    }
    if forms.is_empty() && needs_distinct_keys {
        return Err(solver.rules.refusal(id, "`minProperties` cannot demand more than one key that is not declared"));
    }
    Ok(forms)
}
