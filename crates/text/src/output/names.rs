//! The names by which flags choose a format.

/// Each format has its own name, and then the others that vLLM and SGLang use for it.
pub(super) type FormatNames<T> = [(T, &'static [&'static str])];

/// A hyphen counts as an underscore, since the two projects often differ in nothing else.
pub(super) fn find<T: Copy>(names: &FormatNames<T>, kind: &str, name: &str) -> Result<T, String> {
    let wanted = name.replace('-', "_");
    names.iter().find(|(_, names)| names.contains(&wanted.as_str())).map(|(format, _)| *format).ok_or_else(|| {
        let known: Vec<_> = names.iter().map(|(_, names)| names[0]).collect();
        format!("unknown {kind} format `{name}`; choose {} or response_template", known.join(", "))
    })
}

pub(super) fn name_of<T: PartialEq>(names: &FormatNames<T>, format: &T) -> &'static str {
    names.iter().find(|(listed, _)| listed == format).map_or("", |(_, names)| names[0])
}
