//! Filters one request to a model: its query, its headers and its body.

use http::{
    HeaderMap, HeaderValue, Method,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use keyweir_config::{
    dialect::Dialect,
    glob::any_matches,
    path::Path,
    policy::Provider,
    refusal::{Reason, Refusal},
};

use super::{
    filter::{Edits, Filter, Findings},
    headers::{is_among, tokens},
};

/// What the old bytes' checksums would make the provider refuse.
const CHECKSUMS: [&str; 4] = ["content-md5", "digest", "content-digest", "repr-digest"];

/// One request, as the filter needs to know it.
pub struct ModelRequest<'a> {
    pub provider: &'a Provider,
    pub dialect: &'a Dialect,
    pub method: &'a Method,
    pub path: &'a Path<'a>,
    pub query: Option<&'a str>,
    pub max_depth: u16,
    /// Whether a budget needs to know what the request may cost, and what it did.
    pub needs_usage: bool,
}

impl ModelRequest<'_> {
    /// Returns edits if the body cannot go as it is. It then goes decoded, and `headers` are brought in line.
    pub fn filter(&self, headers: &mut HeaderMap, decoded: &[u8]) -> Result<(Option<Edits>, Findings), Refusal> {
        let Self { provider, dialect, max_depth: depth, needs_usage: metered, .. } = *self;
        dialect.check_query(self.query.unwrap_or_default(), &provider.rules.keep_tools)?;
        let (edits, mut findings) = if decoded.is_empty() {
            (None, Findings::default())
        } else {
            declare_json(headers)?;
            let shape = dialect.body_shape(self.method, self.path)?;
            Filter { provider, dialect, shape, depth, metered }.find_edits(decoded)?
        };
        if let Some(model) = dialect.model_in_path(self.path)?.filter(|_| self.method != Method::GET) {
            findings.note_model(provider, &model)?;
        }
        if !decoded.is_empty() {
            findings.demand_model(provider)?;
        }
        let mut markers = dialect.rules.refuse_stripping.iter();
        if findings.stripped_server_tool
            && markers.any(|(name, value)| headers.get_all(name).iter().any(|own| own == value))
        {
            return Err(findings.refusal(provider, "refuse_stripping"));
        }
        for name in dialect.rules.strip_headers.iter().filter(|name| !any_matches(&provider.rules.keep_tools, name)) {
            let spellings: Vec<_> = headers.keys().filter(|own| is_among(&[name], own)).cloned().collect();
            for spelling in spellings {
                headers.remove(spelling);
                findings.note_stripped(name, false);
            }
        }
        for rule in &dialect.rules.surcharges {
            let names = headers.keys().filter(|name| is_among(&[&rule.header], name));
            if names.flat_map(|name| tokens(headers, name)).any(|value| !rule.unless.iter().any(|free| free == value)) {
                findings.demand.add_surcharge(&rule.name);
            }
        }
        if edits.is_some() {
            CHECKSUMS.into_iter().chain([CONTENT_ENCODING.as_str()]).for_each(|name| drop(headers.remove(name)));
        }
        Ok((edits, findings))
    }
}

/// The body was read as JSON in UTF-8, so the provider must not be told to read it as something else.
fn declare_json(headers: &mut HeaderMap) -> Result<(), Refusal> {
    let mut is_other = headers.get_all(CONTENT_TYPE).iter().count() != 1;
    for value in headers.get_all(CONTENT_TYPE).iter().filter(|value| *value != "application/json") {
        let value = String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase().replace(['"', ' ', '\t'], "");
        let mut charsets = value.split(';').filter_map(|parameter| parameter.strip_prefix("charset"));
        if charsets.any(|charset| !matches!(charset, "=utf-8" | "=utf8" | "=us-ascii")) {
            return Err(Reason::UnreadableBody.refuse("the body's charset is not UTF-8"));
        }
        is_other |= value.split(';').next() != Some("application/json");
    }
    if is_other {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    Ok(())
}
