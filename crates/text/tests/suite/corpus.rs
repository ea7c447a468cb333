//! Samples answers under each schema of a corpus, for `check_schemas.py` to validate.

use std::io::Write;

use baton_text::{Constraint, GrammarEngine, TextFiles, TriedGrammar};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use crate::grammar::engine;
use crate::schema::{Sampler, names_in};
use crate::{PIECES, SMOL};

#[test]
#[ignore = "check_schemas.py runs it on a corpus"]
fn answers_are_sampled() {
    let variable = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set"));
    let schemas = std::fs::read_to_string(variable("BATON_TEST_SCHEMAS")).unwrap();
    let mut results = std::fs::File::create(variable("BATON_TEST_ANSWERS")).unwrap();
    // Bytes reach more of a grammar for the time, and a real vocabulary tries the parser's limits.
    let count: usize = variable("BATON_TEST_ANSWER_COUNT").parse().unwrap();
    let counts = [count.saturating_sub(1), count.min(1)];
    let engines: [(&TextFiles, GrammarEngine); 2] = [(&PIECES, engine(&PIECES)), (&SMOL, engine(&SMOL))];
    let samplers = engines.each_ref().map(|(files, _)| Sampler::new(files));
    for (number, line) in schemas.lines().enumerate() {
        let (start, mut rng) = (std::time::Instant::now(), StdRng::seed_from_u64(number as u64));
        let schema = serde_json::from_str::<Value>(line).map_err(|error| error.to_string());
        let names = schema.as_ref().map(names_in).unwrap_or_default();
        let compile = |schema| match engines[1].1.compile_and_try(&Constraint::JsonSchema(schema).into()) {
            Ok(TriedGrammar { compiled, slow_after: None }) => Ok(compiled),
            Ok(_) => Err("its masks are too slow".to_owned()),
            Err(error) => Err(error.to_string()),
        };
        let (grammar, seconds) = (schema.and_then(compile), start.elapsed().as_secs_f64());
        let mut answers = Vec::new();
        for (((_, engine), sampler), count) in engines.iter().zip(&samplers).zip(counts) {
            let (Ok(grammar), 1..) = (&grammar, count) else { continue };
            let matcher = engine.matcher(grammar).unwrap();
            answers.extend((0..count).map(|_| sampler.answer(matcher.clone(), &names, &mut rng)));
        }
        writeln!(results, "{}", json!({"grammar": grammar, "seconds": seconds, "answers": answers})).unwrap();
    }
}
