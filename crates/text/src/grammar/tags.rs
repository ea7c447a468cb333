//! Structural tags, in both forms that vLLM and SGLang take: free text in which a trigger starts a constrained span.

use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, one_of};
use super::quote::regex;
use super::refusal::{check_size, invalid};
use crate::Result;

const MAX_TRIGGERS: usize = 64;

/// What comes after a part of the format. Free text can end only at a known string, or at the very end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Then {
    End,
    More,
}

fn text<'a>(format: &'a Value, key: &str) -> Result<&'a str> {
    format[key].as_str().ok_or_else(|| invalid(format!("structural tag: `{key}` must be a string")))
}

fn list<'a>(format: &'a Value, key: &str) -> Result<&'a Vec<Value>> {
    format[key].as_array().ok_or_else(|| invalid(format!("structural tag: `{key}` must be a list")))
}

pub fn structural_tag(lark: &mut Lark, tag: &Value) -> Result<String> {
    check_size(tag.to_string().len())?;
    if let Some(format) = tag.get("format") {
        return any_format(lark, format, Then::End);
    }
    let upgrade = |structure: &Value| {
        let content = json!({"type": "json_schema", "json_schema": structure.get("schema").unwrap_or(&json!({}))});
        json!({"begin": structure["begin"], "content": content, "end": structure["end"]})
    };
    let tags: Vec<_> = list(tag, "structures")?.iter().map(upgrade).collect();
    triggered(lark, &json!({"triggers": tag["triggers"], "tags": tags}), Then::End)
}

fn any_format(lark: &mut Lark, format: &Value, then: Then) -> Result<String> {
    let body = match text(format, "type")? {
        "const_string" => lark.literal(text(format, "value")?),
        "json_schema" if format.get("style").is_none_or(|style| style == "json") => {
            lark.json(&format["json_schema"])?
        }
        "regex" => regex(text(format, "pattern")?),
        "grammar" => lark.grammar(text(format, "grammar")?)?,
        "any_text" => last_text(format, then)?,
        "or" => one_of(list(format, "elements")?.iter().map(|element| any_format(lark, element, then)))?,
        "sequence" => {
            let elements = list(format, "elements")?;
            let after = |index| if index + 1 == elements.len() { then } else { Then::More };
            let parts = elements.iter().enumerate().map(|(index, element)| any_format(lark, element, after(index)));
            format!("\"\" {}", parts.collect::<Result<Vec<_>>>()?.join(" "))
        }
        "tag" => one_tag(lark, format, 0)?,
        "triggered_tags" => triggered(lark, format, then)?,
        "tags_with_separator" => {
            let tag = any_tag(lark, format)?;
            let separator = lark.literal(text(format, "separator")?);
            let more = if format["stop_after_first"] == true { String::new() } else { format!("({separator} {tag})*") };
            format!("({tag} {more}){}", if format["at_least_one"] == true { "" } else { "?" })
        }
        other => return Err(invalid(format!("structural tag: this `{other}` format is not supported"))),
    };
    Ok(lark.rule("", &body))
}

fn last_text(format: &Value, then: Then) -> Result<String> {
    refuse_excludes(format)?;
    match then {
        Then::End => Ok(ANY_TEXT.into()),
        Then::More => Err(invalid("structural tag: free text must be the content of a tag, or come last")),
    }
}

/// Matches a tag, less the first `skip` bytes of its beginning.
fn one_tag(lark: &mut Lark, tag: &Value, skip: usize) -> Result<String> {
    let (begin, end) = (lark.literal(&text(tag, "begin")?[skip..]), text(tag, "end")?);
    if tag["content"]["type"] == "any_text" && !end.is_empty() {
        refuse_excludes(&tag["content"])?;
        return Ok(format!("{begin} {}", lark.until(end)));
    }
    Ok(format!("{begin} {} {}", any_format(lark, &tag["content"], Then::More)?, lark.literal(end)))
}

fn any_tag(lark: &mut Lark, format: &Value) -> Result<String> {
    let tags = one_of(list(format, "tags")?.iter().map(|tag| one_tag(lark, tag, 0)))?;
    Ok(lark.rule("", &tags))
}

fn triggered(lark: &mut Lark, format: &Value, then: Then) -> Result<String> {
    let (at_least_one, only_one) = (format["at_least_one"] == true, format["stop_after_first"] == true);
    let first = if at_least_one { any_tag(lark, format)? } else { String::new() };
    if at_least_one && only_one {
        return Ok(first);
    }
    let triggers: Vec<&str> = list(format, "triggers")?.iter().filter_map(Value::as_str).collect();
    if triggers.len() > MAX_TRIGGERS {
        return Err(invalid(format!("structural tag: more than {MAX_TRIGGERS} triggers")));
    }
    let spans = one_of(list(format, "tags")?.iter().map(|tag| {
        let begin = text(tag, "begin")?;
        let trigger = triggers.iter().find(|trigger| !trigger.is_empty() && begin.starts_with(**trigger));
        let trigger = trigger.ok_or_else(|| invalid(format!("structural tag: no trigger starts `{begin}`")))?;
        // A trigger may be only the start of a special token's name.
        let length = match lark.first_special(begin) {
            Some((0, length, _)) => length.max(trigger.len()),
            _ => trigger.len(),
        };
        Ok(format!("{} {}", lark.until(&begin[..length]), one_tag(lark, tag, length)?))
    }))?;
    let rest = last_text(format, then)?;
    Ok(if only_one { format!("({spans} | {rest})") } else { format!("{first} {spans}* {rest}") })
}

fn refuse_excludes(format: &Value) -> Result<()> {
    match format["excludes"].as_array() {
        Some(excludes) if !excludes.is_empty() => Err(invalid("structural tag: `excludes` is not supported")),
        _ => Ok(()),
    }
}
