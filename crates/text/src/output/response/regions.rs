//! Cuts an answer into regions as it streams. Text is sent on as it comes, and calls once their region has closed.

use std::ops::Range;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::anchor::{Anchor, AnchorSearch};
use super::arguments;
use super::content::ContentKind;
use super::template::{FieldRole, ResponseStart, ResponseTemplate};
use crate::output::calls::ToolTypes;
use crate::output::delta::{Delta, emit};
use crate::output::parser::AnswerParser;

pub(crate) struct RegionParser {
    template: Arc<ResponseTemplate>,
    /// `None` if calls are not to be parsed.
    types: Option<ToolTypes>,
    text: String,
    /// The part of `text` that is neither the prompt's nor the stop id's.
    shown: Range<usize>,
    stop_text: String,
    search: AnchorSearch,
    region: OpenRegion,
    /// Whether each field has had any text.
    has_text: Vec<bool>,
    calls: usize,
}

#[derive(Default)]
struct OpenRegion {
    /// `None` between regions, if no field takes that text.
    field: Option<usize>,
    anchor: Range<usize>,
    groups: Map<String, Value>,
    /// The text has been sent on up to here, but for `blank`.
    sent: usize,
    has_begun: bool,
    /// Whitespace that is dropped if nothing visible follows it.
    blank: String,
}

impl OpenRegion {
    fn outside(template: &ResponseTemplate, at: usize) -> Self {
        let field = template.fields.iter().position(|field| field.open.is_none());
        Self { field, anchor: at..at, sent: at, ..Self::default() }
    }
}

impl RegionParser {
    pub fn new(start: &ResponseStart, types: Option<ToolTypes>) -> Self {
        let mut parser = Self {
            template: start.template.clone(),
            types,
            text: String::new(),
            shown: start.prefix.len()..usize::MAX,
            stop_text: String::new(),
            search: AnchorSearch::default(),
            region: OpenRegion::outside(&start.template, 0),
            has_text: vec![false; start.template.fields.len()],
            calls: 0,
        };
        parser.push(&start.prefix, &mut Vec::new());
        parser
    }

    fn advance(&mut self, has_ended: bool, deltas: &mut Vec<Delta>) {
        let template = self.template.clone();
        loop {
            // Each anchor comes with the field that it opens, if it opens one.
            let current = self.region.field.map(|index| &template.fields[index]);
            let is_outside = current.is_none_or(|field| field.open.is_none());
            let fields = template.fields.iter().enumerate().filter(|_| is_outside);
            let openers = fields.filter_map(|(index, field)| Some((field.open.as_ref()?, Some(index))));
            let closer = current.and_then(|field| Some((field.close.as_ref()?, None)));
            let (anchors, opened): (Vec<&Anchor>, Vec<Option<usize>>) = openers.chain(closer).unzip();

            let Some(found) = self.search.run(&anchors, &self.text, has_ended) else { break };
            let (span, groups) = (found.span.clone(), anchors[found.anchor].groups(&self.text, found.span));
            if let Some(field) = opened[found.anchor] {
                self.close(span.start..span.start, deltas);
                self.region =
                    OpenRegion { field: Some(field), sent: span.end, anchor: span, groups, ..OpenRegion::default() };
            } else {
                self.region.groups.extend(groups);
                self.close(span, deltas);
            }
        }
        if has_ended {
            self.close(self.text.len()..self.text.len(), deltas);
        } else {
            self.send_text(self.search.held_from(), deltas);
        }
    }

    fn send_text(&mut self, end: usize, deltas: &mut Vec<Delta>) {
        let (region, mut text) = (&mut self.region, String::new());
        let Some(index) = region.field else { return };
        let field = &self.template.fields[index];
        let delta = match field.role {
            FieldRole::Content => Delta::Content,
            FieldRole::Reasoning => Delta::Reasoning,
            FieldRole::Calls | FieldRole::Other => return,
        };
        let start = std::mem::replace(&mut region.sent, end);
        for (offset, c) in self.text[start..end].char_indices() {
            let is_shown = self.shown.contains(&(start + offset));
            if field.parser.strips && c.is_whitespace() {
                region.blank.extend((is_shown && region.has_begun).then_some(c));
                continue;
            } else if is_shown {
                if std::mem::replace(&mut self.has_text[index], true) && !region.has_begun {
                    text += &field.join;
                }
                text.extend(region.blank.drain(..).chain([c]));
            }
            region.has_begun = true;
        }
        emit(deltas, delta(text));
    }

    fn close(&mut self, anchor: Range<usize>, deltas: &mut Vec<Delta>) {
        self.send_text(anchor.start, deltas);
        let region = std::mem::replace(&mut self.region, OpenRegion::outside(&self.template, anchor.end));
        let field = region.field.map(|index| &self.template.fields[index]);
        let Some(field) = field.filter(|field| field.role == FieldRole::Calls) else { return };
        let cut = |from: usize, to: usize| self.text.get(from..to.min(self.shown.end)).unwrap_or_default();
        let written = cut(region.anchor.start.max(self.shown.start), anchor.end);
        if written.trim().is_empty() {
            return;
        }
        let body = cut(region.anchor.end, anchor.start);
        // These parsers find something in any text, so they would make a whole call of one that was cut short.
        let is_lax = matches!(field.parser.kind, ContentKind::Tags { .. } | ContentKind::Lines { .. });
        let is_cut =
            is_lax && field.close.is_some() && anchor.start == self.text.len() && anchor.start == self.shown.end;
        match self
            .types
            .as_ref()
            .filter(|_| !is_cut)
            .and_then(|types| arguments::calls(field, body, &region.groups, types))
        {
            Some(calls) => {
                for (name, text) in calls {
                    emit(deltas, Delta::ToolCall { index: self.calls, name });
                    emit(deltas, Delta::ToolArguments { index: self.calls, text });
                    self.calls += 1;
                }
            }
            None => emit(deltas, Delta::Content(written.into())),
        }
    }
}

impl AnswerParser for RegionParser {
    fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        self.text += text;
        self.advance(false, deltas);
    }

    fn expect_end(&mut self, text: &str) {
        self.stop_text = text.into();
    }

    fn finish(&mut self, deltas: &mut Vec<Delta>) {
        self.shown.end = self.shown.end.min(self.text.len());
        self.text += &std::mem::take(&mut self.stop_text);
        self.advance(true, deltas);
    }

    fn is_reasoning(&self) -> bool {
        self.region.field.is_some_and(|index| self.template.fields[index].role == FieldRole::Reasoning)
    }

    fn calls(&self) -> usize {
        self.calls
    }
}
