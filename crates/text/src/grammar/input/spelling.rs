//! Turns a pattern of text into the pattern of that text as a call's string holds it.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look, Repetition};
use serde_json::json;

use crate::Result;
use crate::grammar::refusal::invalid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StringSpelling {
    Plain,
    /// Each character has one spelling, which is an escape only where JSON demands that.
    Json,
}

impl StringSpelling {
    pub fn spell(self, pattern: &Hir) -> Result<Hir> {
        self.spell_part(pattern, true, true)
    }

    /// A pattern always matches a whole text, so an anchor at its `start` or its `end` says nothing.
    fn spell_part(self, part: &Hir, start: bool, end: bool) -> Result<Hir> {
        Ok(match part.kind() {
            HirKind::Empty => Hir::empty(),
            HirKind::Look(Look::Start) if start => Hir::empty(),
            HirKind::Look(Look::End) if end => Hir::empty(),
            HirKind::Look(_) => return Err(invalid("a regex can have anchors only at its ends")),
            HirKind::Literal(_) | HirKind::Class(_) if self == Self::Plain => part.clone(),
            HirKind::Literal(text) => escaped(&String::from_utf8_lossy(&text.0)),
            HirKind::Class(Class::Unicode(class)) => escaped_class(class.clone()),
            HirKind::Class(Class::Bytes(class)) => class.to_unicode_class().map_or_else(Hir::fail, escaped_class),
            HirKind::Capture(group) => self.spell_part(&group.sub, start, end)?,
            HirKind::Repetition(run) => {
                let sub = Box::new(self.spell_part(&run.sub, false, false)?);
                Hir::repetition(Repetition { min: run.min, max: run.max, greedy: true, sub })
            }
            HirKind::Alternation(options) => {
                Hir::alternation(options.iter().map(|it| self.spell_part(it, start, end)).collect::<Result<_>>()?)
            }
            HirKind::Concat(parts) => {
                let spell = |(at, part)| self.spell_part(part, start && at == 0, end && at + 1 == parts.len());
                Hir::concat(parts.iter().enumerate().map(spell).collect::<Result<_>>()?)
            }
        })
    }
}

fn escaped(text: &str) -> Hir {
    let quoted = json!(text).to_string();
    Hir::literal(&quoted.as_bytes()[1..quoted.len() - 1])
}

fn escaped_class(mut plain: ClassUnicode) -> Hir {
    let ranges = [('\0', '\x1f'), ('"', '"'), ('\\', '\\')];
    let mut special = ClassUnicode::new(ranges.map(|(first, last)| ClassUnicodeRange::new(first, last)));
    special.intersect(&plain);
    plain.difference(&special);
    let escapes = special.iter().flat_map(|range| range.start()..=range.end()).map(|c| escaped(&c.to_string()));
    let plain = (!plain.ranges().is_empty()).then(|| Hir::class(Class::Unicode(plain)));
    Hir::alternation(plain.into_iter().chain(escapes).collect())
}
