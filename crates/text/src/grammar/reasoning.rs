//! Writes the grammar of the reasoning before a constrained answer, and of the messages of a format with channels.

use super::lark::Lark;
use super::quote::{quote, without};
use crate::output::reasoning_format::{BODY_ENDS, MESSAGE_START};
use crate::{Reasoning, ReasoningFormat};

/// With channels, this ends where the next message's header begins.
pub(super) fn reasoning(lark: &mut Lark, Reasoning { format, open }: Reasoning) -> String {
    let opener = format.opener();
    if format.has_channels() {
        return format!("({} {})?", lark.literal(opener), body_before_next(lark, format));
    }
    let rest = format!(r"{} /\n{{0,2}}/", lark.until(format.closer()));
    if open {
        return rest;
    }
    let mut mark = |mark| match lark.first_special(mark) {
        Some(_) => lark.literal(mark),
        // Without the lazy rule, free text that may come in place of the reasoning would swallow the mark.
        None => lark.rule("[lazy]", &quote(mark)),
    };
    let of_none = format.mark_of_none().map(|it| format!("| {}", mark(it))).unwrap_or_default();
    format!("({} {rest} {of_none})?", mark(opener))
}

/// Matches the header that the text for the user must follow, if there is one.
pub(super) fn answer_header(lark: &Lark, reasoning: Option<Reasoning>) -> String {
    reasoning.and_then(|it| it.format.headers()).map(|headers| lark.literal(headers.answer)).unwrap_or_default()
}

/// Matches the rest of a message and then `end`. The parser would take a mark that is spelled out for the real one.
pub(super) fn body(lark: &mut Lark, end: &str) -> String {
    lark.text_before(&[without(&BODY_ENDS)], end)
}

pub(super) fn body_before_next(lark: &mut Lark, format: ReasoningFormat) -> String {
    body(lark, &[format.closer(), MESSAGE_START].concat())
}
