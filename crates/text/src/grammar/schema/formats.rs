//! The values of `format` that are enforced. The standard makes any other an annotation.

pub enum StringFormat {
    /// llguidance has a pattern for it.
    Known(&'static str),
    Pattern(String),
}

/// llguidance's dates and times include the year 0, a 29th of February in every year, and leap seconds at any hour.
const DATE: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-",
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str =
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]";

pub fn find(name: &str) -> Option<StringFormat> {
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    let pattern = match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}[tT]{TIME}"),
        "ipv4" => format!(r"{OCTET}(?:\.{OCTET}){{3}}"),
        "uuid" => uuid(HEX, HEX),
        // pydantic writes these formats.
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&name[4..], "[89abAB]"),
        _ => {
            return ["duration", "email", "hostname", "ipv6", "uri"]
                .into_iter()
                .find(|it| *it == name)
                .map(StringFormat::Known);
        }
    };
    Some(StringFormat::Pattern(format!("^{pattern}$")))
}
