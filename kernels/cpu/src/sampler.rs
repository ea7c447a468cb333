//! Samples a token and computes logprobs from a row of logits, in a few vector sweeps that never sort the vocabulary.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_protocol::{Logprobs, LogprobsMode, LogprobsWanted, OutputSpec, Pick, RowOutput, Sample, SamplingParams};

use crate::simd::math::{exp2, greatest};
use crate::simd::{LANES, Simd};

const MASKED: f32 = f32::NEG_INFINITY;

/// Sampling finds the right stretch of this many tokens by vector sums, and walks only that one token by token.
const STRETCH: usize = 256;

/// Computes all that `spec` asks for but the hidden state. Each slice of `scratch` is one vector longer than `logits`.
#[inline(always)]
pub fn row_output<V: Simd>(logits: &[f32], spec: &OutputSpec, scratch: [&mut [f32]; 3]) -> RowOutput {
    let [values, first, second] = scratch;
    let token = match &spec.pick {
        Pick::None => 0,
        Pick::Given(token) | Pick::GivenUnder(token, _) => *token,
        Pick::Sample(sample) => sample_token::<V>(logits, sample, [values, first, second]) as u32,
    };
    let mut output = RowOutput { token, ..RowOutput::default() };
    let wanted = spec.logprobs.as_ref();
    let Some(sample) = spec.scaled_by() else {
        if wanted.is_some() || spec.entropy {
            let (logprobs, entropy) = score::<V>(logits, 1.0, token, wanted);
            (output.logprobs, output.entropy) = (logprobs, spec.entropy.then_some(entropy));
        }
        return output;
    };
    let temperature = if sample.params.temperature > 0.0 { sample.params.temperature } else { 1.0 };
    output.logprobs = score::<V>(narrow::<V>(logits, sample, [values, first, second]), temperature, token, wanted).0;
    if spec.entropy {
        output.entropy = Some(score::<V>(logits, 1.0, token, None).1);
    }
    output
}

/// Scores `token` at a temperature. It also gives the entropy, which is right only at a temperature of 1.
#[inline(always)]
fn score<V: Simd>(
    logits: &[f32],
    temperature: f32,
    token: u32,
    wanted: Option<&LogprobsWanted>,
) -> (Option<Logprobs>, f32) {
    let logit = |id: u32| logits.get(id as usize).copied().unwrap_or(MASKED);
    let (peak, chosen) = (greatest::<V>(logits), logit(token));
    // Logits this far below the peak weigh nothing, and the bound keeps infinities out of the moment.
    let lowest = V::splat(-1000.0 * temperature.max(1.0));
    let (mut total, mut moment, mut likelier) = (V::zero(), V::zero(), 0);
    for chunk in logits.chunks(LANES) {
        let values = V::load_or(chunk, MASKED);
        let below = (values - V::splat(peak)).max(lowest);
        let weight = exp2(below * V::splat(sharpness(temperature)));
        total = total + weight;
        moment = weight.mul_add(below, moment);
        likelier += values.at_least(V::splat(chosen.next_up())).count_ones();
    }
    let total = total.sum();
    let entropy = total.ln() - moment.sum() / total;
    let Some(wanted) = wanted else { return (None, entropy) };
    let logprob = |logit: f32| if logit == MASKED { MASKED } else { (logit - peak) / temperature - total.ln() };
    let mut top = likeliest::<V>(logits, wanted.top as usize);
    top.sort_unstable_by(by_likelihood);
    let logprobs = Logprobs {
        logprob: logprob(chosen),
        rank: likelier + 1,
        top: top.into_iter().map(|(id, logit)| (id, logprob(logit))).collect(),
        ids: wanted.ids.iter().map(|&id| logprob(logit(id))).collect(),
    };
    (Some(logprobs), entropy)
}

/// Returns what a logit is multiplied by to become a power of two.
fn sharpness(temperature: f32) -> f32 {
    (LOG2_E / temperature).clamp(f32::MIN_POSITIVE, f32::MAX)
}

fn by_likelihood(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Returns the indices of a mask's set bits.
#[inline(always)]
fn lanes(mut mask: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lane)
    })
}

/// Returns the `count` greatest values with their ids, in no order. Most vectors fall below the floor so far, and are
/// skipped.
#[inline(always)]
fn likeliest<V: Simd>(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let count = count.min(values.len());
    let mut found = Vec::new();
    if count == 0 {
        return found;
    }
    let trim = |found: &mut Vec<(u32, f32)>| {
        let last = found.select_nth_unstable_by(count - 1, by_likelihood).1.1;
        found.truncate(count);
        last
    };
    let mut floor = MASKED;
    for (index, chunk) in values.chunks(LANES).enumerate() {
        let mask = V::load_or(chunk, f32::NAN).at_least(V::splat(floor));
        if mask != 0 {
            found.extend(lanes(mask).map(|lane| ((index * LANES + lane) as u32, chunk[lane])));
            if found.len() >= 2 * count + LANES {
                floor = trim(&mut found).next_up();
            }
        }
    }
    if found.len() > count {
        trim(&mut found);
    }
    found
}

/// Returns the lowest id of the greatest value.
#[inline(always)]
fn first_greatest<V: Simd>(values: &[f32]) -> usize {
    let peak = V::splat(greatest::<V>(values));
    for (index, chunk) in values.chunks(LANES).enumerate() {
        if let Some(lane) = lanes(V::load_or(chunk, f32::NAN).at_least(peak)).next() {
            return index * LANES + lane;
        }
    }
    0
}

/// Copies the logits to the front of `values`, with the sample's masks, bias and penalties.
#[inline(always)]
fn adjust<'a>(logits: &[f32], sample: &Sample, values: &'a mut [f32]) -> &'a mut [f32] {
    let values = &mut values[..logits.len()];
    values.copy_from_slice(logits);
    for adjustment in sample.adjustments(values.len()) {
        let value = &mut values[adjustment.id as usize];
        // An extreme penalty may overflow, and must neither hide a token nor outweigh a ban.
        *value = if adjustment.penalty == f32::INFINITY { MASKED } else { adjustment.apply(*value).clamp(-1e37, 1e37) };
    }
    if let Some(allowed) = &sample.allowed {
        for (index, values) in values.chunks_mut(32).enumerate() {
            let word = allowed.get(index).copied().unwrap_or(0);
            for (bit, value) in values.iter_mut().enumerate() {
                *value = if word >> bit & 1 == 1 { *value } else { MASKED };
            }
        }
    }
    values
}

/// Returns the logits that the sample's logprobs are taken from, before the temperature.
#[inline(always)]
fn narrow<'a, V: Simd>(logits: &[f32], sample: &Sample, [values, first, second]: [&'a mut [f32]; 3]) -> &'a [f32] {
    let (values, params) = (adjust(logits, sample, values), &*sample.params);
    if params.logprobs_mode != LogprobsMode::Processed || !params.has_filters() {
        return values;
    }
    let (cut, floor) = weigh::<V>(values, greatest::<V>(values), params, [&mut *first, second]);
    let kept = adjust(logits, sample, first);
    for (logit, &weight) in kept.iter_mut().zip(values.iter()) {
        *logit = if *logit >= cut && weight >= floor { *logit } else { MASKED };
    }
    kept
}

#[inline(always)]
fn sample_token<V: Simd>(logits: &[f32], sample: &Sample, [values, first, second]: [&mut [f32]; 3]) -> usize {
    let (values, params) = (adjust(logits, sample, values), &*sample.params);
    let peak = greatest::<V>(values);
    if peak == MASKED {
        // Bans left nothing. The grammar outranks them, since a token outside it could not be accepted.
        let allowed =
            |id: &usize| sample.allowed.iter().all(|mask| mask.get(id / 32).is_some_and(|w| w >> (id % 32) & 1 == 1));
        return (0..values.len()).find(allowed).unwrap_or(0);
    }
    if params.temperature <= 0.0 {
        return first_greatest::<V>(values);
    }
    let (_, floor) = weigh::<V>(values, peak, params, [first, second]);
    walk::<V>(values, floor, sample.uniform())
}

/// Replaces adjusted logits with their weights. It returns the lowest logit and the lowest weight that the filters keep.
#[inline(always)]
fn weigh<V: Simd>(values: &mut [f32], peak: f32, params: &SamplingParams, scratch: [&mut [f32]; 2]) -> (f32, f32) {
    let mut cut = MASKED;
    if (1..values.len()).contains(&(params.top_k as usize)) {
        cut = likeliest::<V>(values, params.top_k as usize).iter().map(|top| top.1).fold(peak, f32::min);
        values.iter_mut().for_each(|value| *value = if *value >= cut { *value } else { MASKED });
    }
    let sharpness = V::splat(sharpness(params.temperature));
    for chunk in values.chunks_mut(LANES) {
        exp2((V::load(chunk) - V::splat(peak)) * sharpness).store(chunk);
    }
    // The likeliest token now weighs 1, and the other two filters are floors on weights.
    let floor = if params.top_p < 1.0 { nucleus_floor::<V>(values, params.top_p, scratch) } else { 0.0 };
    (cut, floor.max(params.min_p).min(1.0))
}

#[inline(always)]
fn mass<V: Simd>(weights: &[f32], floor: f32) -> f32 {
    let mut total = V::zero();
    for chunk in weights.chunks(LANES) {
        total = total + V::load(chunk).keep_at_least(V::splat(floor));
    }
    total.sum()
}

/// Finds the highest floor that keeps `top_p` of the mass. As in quickselect, each round tries one of the remaining
/// weights, and keeps only those on the side where the answer lies. Each slice of `scratch` is one vector longer than
/// `weights`.
#[inline(always)]
fn nucleus_floor<V: Simd>(weights: &[f32], top_p: f32, scratch: [&mut [f32]; 2]) -> f32 {
    let total = mass::<V>(weights, 0.0);
    let [mut candidates, mut spare] = scratch;
    // All the weights below this one together could not fill the part that is left out.
    let mut floor = (total * (1.0 - top_p) / weights.len() as f32).max(f32::MIN_POSITIVE);
    let mut count = select::<V>(weights, floor..f32::INFINITY, candidates);
    let mut missing = total * top_p;
    while count > 0 {
        let tried = candidates[count * 5 / 13];
        let found = mass::<V>(&candidates[..count], tried);
        let side = if found >= missing {
            floor = tried;
            tried.next_up()..f32::INFINITY
        } else {
            missing -= found;
            0.0..tried
        };
        count = select::<V>(&candidates[..count], side, spare);
        std::mem::swap(&mut candidates, &mut spare);
    }
    floor
}

/// Copies the values within `range`, and counts them.
#[inline(always)]
fn select<V: Simd>(values: &[f32], range: Range<f32>, selected: &mut [f32]) -> usize {
    let mut count = 0;
    for chunk in values.chunks(LANES) {
        let chunk = V::load_or(chunk, f32::NAN);
        let mask = chunk.at_least(V::splat(range.start)) & !chunk.at_least(V::splat(range.end));
        if V::WIDE || mask != 0 {
            chunk.compress(mask).store(&mut selected[count..count + LANES]);
            count += mask.count_ones() as usize;
        }
    }
    count
}

/// Returns the first id at which the running mass of the weights from `floor` up exceeds `uniform` times their total.
#[inline(always)]
fn walk<V: Simd>(weights: &[f32], floor: f32, uniform: f64) -> usize {
    let mut masses = Vec::with_capacity(weights.len().div_ceil(STRETCH));
    for stretch in weights.chunks(STRETCH) {
        masses.push(f64::from(mass::<V>(stretch, floor)));
    }
    let mut remaining = uniform * masses.iter().sum::<f64>();
    let start = STRETCH * spend(masses.into_iter(), &mut remaining);
    let kept = weights[start..].iter().take(STRETCH).map(|&weight| if weight >= floor { weight.into() } else { 0.0 });
    start + spend(kept, &mut remaining)
}

/// Subtracts masses until one exceeds what remains. If rounding leaves some over, the last one above 0 takes it.
fn spend(masses: impl Iterator<Item = f64>, remaining: &mut f64) -> usize {
    let mut last = 0;
    for (index, mass) in masses.enumerate().filter(|&(_, mass)| mass > 0.0) {
        if *remaining < mass {
            return index;
        }
        *remaining -= mass;
        last = index;
    }
    *remaining = f64::INFINITY;
    last
}
