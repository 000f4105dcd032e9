//! The body filter under the built-in rule files, with no network.

#![expect(clippy::unwrap_used, clippy::panic, reason = "a test that cannot go on should panic")]

mod channels;
mod free_form;
mod options;
mod properties;
mod reading;
mod validity;

use http::{HeaderMap, HeaderName, Method};
use keyweir::inspect::{filter::Findings, model::ModelRequest};
use keyweir_config::{Config, LoadRequest, path::Path, policy::Target, refusal::Refusal, values::Url};
use serde_json::Value;

const MESSAGES: &str = "https://api.anthropic.com/v1/messages";
const RESPONSES: &str = "https://api.openai.com/v1/responses";
const CHAT: &str = "https://api.openai.com/v1/chat/completions";
const GEMINI: &str = "https://generativelanguage.googleapis.com/v1/models/m:generateContent";
const BEDROCK: &str = "https://bedrock-runtime.us-east-1.amazonaws.com/model";
const CONVERSE: &str = "https://bedrock-runtime.us-east-1.amazonaws.com/model/a.b%3A0/converse";
const INVOKE: &str = "https://bedrock-runtime.us-east-1.amazonaws.com/model/a.b%3A0/invoke";
const OPENROUTER: &str = "https://openrouter.ai/api/v1";

struct Rules {
    config: Config,
    headers: HeaderMap,
    metered: bool,
}

fn load(text: &str) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Config::load(&LoadRequest { file: Some(file.path().into()), ..LoadRequest::default() }).map_err(|e| e.to_string())
}

/// A built-in provider with these settings.
fn rules(provider: &str, settings: &str) -> Rules {
    let config = load(&format!("[providers.{provider}]\n{settings}")).unwrap();
    Rules { config, headers: HeaderMap::new(), metered: false }
}

/// Bodies are written with `'` for `"`, and `URL` for some URL.
fn text(body: &str) -> String {
    body.replace('\'', "\"").replace("URL", "\"https://out.example/x\"")
}

impl Rules {
    fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.append(HeaderName::from_static(name), value.parse().unwrap());
        self
    }

    fn send(&self, url: &str, body: &[u8]) -> Result<(Option<Vec<u8>>, Findings), Refusal> {
        let (url, method) = (url.parse::<Url>().unwrap(), &Method::POST);
        let path = &Path::parse(url.uri.path()).unwrap();
        let permit = self.config.profile(None).unwrap().decide(&Target::from(&url), method, path)?;
        let (provider, dialect, depth) = (permit.provider(), permit.dialect().unwrap(), self.config.limits.json_depth);
        ModelRequest {
            provider,
            dialect,
            method,
            path,
            query: url.uri.query(),
            max_depth: depth,
            needs_usage: self.metered,
        }
        .filter(&mut self.headers.clone(), body)
        .map(|(edits, findings)| (edits.map(|edits| edits.apply(body.to_vec())), findings))
    }

    #[track_caller]
    fn keeps(&self, url: &str, body: &str) {
        match self.send(url, text(body).as_bytes()) {
            Ok((None, _)) => {}
            Ok((Some(new), _)) => panic!("{body} became {}", String::from_utf8_lossy(&new)),
            Err(refusal) => panic!("{body} is refused: {refusal}"),
        }
    }

    /// Returns what the audit log would name.
    #[track_caller]
    fn changes(&self, url: &str, body: &str, into: &str) -> Vec<String> {
        let (new, findings) = self.send(url, text(body).as_bytes()).unwrap_or_else(|why| panic!("{body}: {why}"));
        let new = new.unwrap_or_else(|| panic!("{body} is not changed"));
        let parsed = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        assert_eq!(parsed(&new), parsed(text(into).as_bytes()), "from {body}");
        findings.stripped
    }

    #[track_caller]
    fn refuses(&self, url: &str, body: &str, reason: &str) {
        let verdict = self.send(url, text(body).as_bytes());
        assert_eq!(verdict.map(drop).map_err(|refusal| refusal.reason.as_str()), Err(reason), "{url} {body}");
    }

    /// `place` is a body with `@` where a tool stands, beside one that stays.
    #[track_caller]
    fn strips_from(&self, url: &str, place: &str, tool: &str) {
        let stripped = self.changes(url, &place.replace('@', tool), &place.replace("@,", "").replace(",@", ""));
        assert!(!stripped.is_empty(), "{tool} goes unrecorded");
    }

    #[track_caller]
    fn is_off(&self, base: &str, paths: &str) {
        paths.split_whitespace().for_each(|path| self.refuses(&format!("{base}/{path}"), "{}", "endpoint_not_allowed"));
    }
}

/// `{"type": KIND}` for each word.
fn typed(kinds: &str) -> impl Iterator<Item = String> {
    kinds.split_whitespace().map(|kind| format!("{{'type':'{kind}'}}"))
}
