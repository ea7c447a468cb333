//! Where an engine is, and its role.

use std::fmt;
use std::str::FromStr;

use baton_protocol::Role;
use reqwest::Url;

/// It is written `ROLE=URL`, or as a bare URL for the role `both`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EngineAddress {
    pub role: Role,
    pub url: Url,
}

impl EngineAddress {
    /// The URL, to which a route's path can be appended.
    pub fn base(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }

    /// An IPv6 address has no brackets here.
    pub fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }
}

impl FromStr for EngineAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (role, url) = match text.split_once('=').filter(|(role, _)| !role.contains('/')) {
            Some((role, url)) => (role.trim().parse()?, url),
            None => (Role::Both, text),
        };
        let url = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("expected ROLE=URL or URL, such as prefill=http://HOST:PORT")?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err("an engine's URL has no user, query or fragment; a key goes in --engine-api-key".into());
        }
        // OpenAI's clients take a URL with this ending, so people copy it from there.
        let path = url.path().trim_end_matches('/').trim_end_matches("/v1").to_owned();
        url.set_path(&path);
        Ok(Self { role, url })
    }
}

impl fmt::Display for EngineAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.role.name(), self.base())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        let read = |text: &str| text.parse::<EngineAddress>().map(|address| address.to_string());
        assert_eq!(read(" prefill = http://A:8000/v1/").unwrap(), "prefill=http://a:8000");
        assert_eq!(read("https://[::1]/llm").unwrap(), "both=https://[::1]/llm");
        assert_eq!("http://[::1]:1".parse::<EngineAddress>().unwrap().host(), "::1");
        for wrong in ["", "host:8000", "127.0.0.1:8000", "encode=http://a", "http://u:p@a", "http://a/?b=c"] {
            assert!(read(wrong).is_err(), "{wrong}");
        }
    }
}
