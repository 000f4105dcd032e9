//! What a request may cost, and what its reply says that it did cost.

mod counts;
mod demand;
mod event_stream;
mod output;
mod picker;

use std::sync::Arc;

use http::{HeaderMap, header::CONTENT_TYPE};
use keyweir_config::dialect::{Dialect, UsageRules};
use serde_json::Value;

pub use self::demand::Demand;
use self::{event_stream::EventStream, picker::Picker};
use crate::{audit::record::Usage, text::label};

/// The usual length of a token of English or code. Estimates use it.
pub const BYTES_PER_TOKEN: u64 = 4;
/// Where model APIs put an error, at the top of a reply or an event.
const ERROR_KEY: &[u8] = b"error";

/// Reads token counts from a reply as it passes, in constant memory.
pub struct Meter {
    dialect: Arc<Dialect>,
    frames: Option<EventStream>,
    picker: Picker,
    usage: Option<Usage>,
    model: Option<String>,
    has_error: bool,
}

/// What a reply has told so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    pub usage: Option<Usage>,
    /// The model that answered.
    pub model: Option<String>,
    /// An estimate of the output tokens that came after the last count.
    pub unreported_output: u64,
    /// Whether it holds an error, as the last event of a stream that has failed does.
    pub has_error: bool,
}

impl Meter {
    /// JSON, lists of JSON and SSE are read alike; only AWS's binary stream needs its type.
    pub fn new(dialect: Arc<Dialect>, content_type: &[u8]) -> Self {
        let frames = content_type.starts_with(b"application/vnd.amazon.eventstream").then(EventStream::default);
        Self { dialect, frames, picker: Picker::default(), usage: None, model: None, has_error: false }
    }

    /// For an HTTP reply, whose headers may hold counts too.
    pub fn for_reply(dialect: Arc<Dialect>, headers: &HeaderMap) -> Self {
        let mut usage = None;
        for rules in dialect.rules.usage.iter().filter(|rules| rules.headers) {
            counts::update(&mut usage, rules, &counts::from_headers(rules, headers));
        }
        let content_type = headers.get(CONTENT_TYPE).map_or(&b""[..], |kind| kind.as_bytes());
        Self { usage, ..Self::new(dialect, content_type) }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let Self { dialect, frames, picker, usage, model, has_error } = self;
        let is_wanted =
            |path: &[u8]| names_model(path) || path == ERROR_KEY || rules_at(dialect, path).next().is_some();
        let mut take = |path: &[u8], json: &[u8]| {
            let before = usage.map(|usage| usage.output_tokens);
            match serde_json::from_slice(json) {
                Ok(Value::String(name)) if names_model(path) => *model = Some(label(&name).into()),
                Ok(error) if path == ERROR_KEY => *has_error |= !error.is_null(),
                Ok(report) => {
                    // After a fallback in mid-stream, only the parts of the usage name the model that took over.
                    if let Some(name) = rules_at(dialect, path).find_map(|rules| counts::last_model(rules, &report)) {
                        *model = Some(label(name).into());
                    }
                    rules_at(dialect, path).for_each(|rules| counts::update(usage, rules, &report));
                    rules_at(dialect, path).for_each(|rules| counts::fill_up_to_total(usage, rules, &report));
                }
                Err(_) => {}
            }
            usage.map_or(0, |usage| usage.output_tokens) > before.unwrap_or(0)
        };
        let mut read = |json: &[u8]| picker.feed(json, is_wanted, &mut take);
        match frames {
            Some(frames) => frames.feed(bytes, read),
            None => read(bytes),
        }
    }

    pub fn finish(self) -> Reading {
        let Self { usage, model, has_error, picker, frames, .. } = self;
        let has_error = has_error || frames.is_some_and(|frames| frames.has_failed);
        Reading { usage, model, unreported_output: picker.output.tokens(), has_error }
    }
}

impl Reading {
    /// Whether output has come that no count covers, as it does while a reply is being written.
    pub fn has_unreported_output(&self) -> bool {
        self.unreported_output > 0
    }

    /// Adds what a later message of the same reply has told.
    pub fn extend(&mut self, later: Self) {
        if later.usage.is_some() {
            self.usage = later.usage;
            self.unreported_output = 0;
        }
        self.model = later.model.or(self.model.take());
        self.unreported_output += later.unreported_output;
        self.has_error = later.has_error;
    }
}

fn names_model(path: &[u8]) -> bool {
    matches!(path, b"model" | b"modelVersion" | b"message.model" | b"response.model")
}

fn rules_at<'a>(dialect: &'a Dialect, path: &'a [u8]) -> impl Iterator<Item = &'a UsageRules> {
    dialect.rules.usage.iter().filter(move |rules| rules.at.iter().any(|at| at.as_bytes() == path))
}
