//! Rewrites a JSON schema in the part of the standard that llguidance follows without a fault.
//!
//! Whatever fits the result fits the original. The reverse holds too, except where a grammar cannot express it: there
//! some valid values are left out. If that would leave a place with no value at all, the schema is refused.
//!
//! `read` makes a graph of rules. `solver` finds the shapes that a value may have under a rule, and `form` puts each in
//! llguidance's terms. `write` drops the forms that could never be finished, and writes the others.

mod automaton;
mod form;
mod formats;
mod keys;
mod pattern;
mod read;
mod rule;
mod shape;
mod solver;
mod terms;
mod write;

use serde_json::Value;

use crate::Result;
use crate::grammar::refusal::invalid;

/// Descriptions and examples are most of a large schema, and are not sent on.
const MAX_SOURCE_BYTES: usize = 2 << 20;

/// This recurses deeply, so it must run on the compiler's stack. All the schemas of a grammar share one count of
/// `steps`.
pub(super) fn simplify(schema: &Value, steps: &mut usize) -> Result<Value> {
    if !schema.is_object() && !schema.is_boolean() {
        return Err(invalid("a JSON schema must be an object"));
    }
    if schema.to_string().len() > MAX_SOURCE_BYTES {
        return Err(invalid(format!("the schema is larger than {MAX_SOURCE_BYTES} bytes")));
    }
    let (rules, root) = read::read(schema)?;
    let mut solver = solver::Solver::new(rules, *steps);
    let simple = write::write(&mut solver, root)?;
    *steps = solver.spent();
    Ok(simple)
}
