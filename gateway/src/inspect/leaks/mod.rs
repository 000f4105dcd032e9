//! The search of `[leaks]`: whether a text holds a secret, under any of the usual encodings.
//!
//! One quick pass picks out the text's long words and its escapes. The words are searched for known values and for
//! patterns. Then the words are read as base64 and as hex, the escapes are undone, and each result is searched in the
//! same way. So encodings may be nested, and the values themselves stay in the broker, which compares them.

mod gzip;
mod layers;
mod mask;
mod patterns;
mod scan;
mod stream;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    ops::Range,
    sync::{Arc, LazyLock},
};

use keyweir_broker::{
    leaks::{Finder, Label, LabelKind, MIN_WORD_LENGTH, Watchlist, is_word_byte},
    placeholder::Placeholder,
};
use keyweir_config::{
    policy::Target,
    refusal::{Reason, Refusal},
};
use memchr::memmem;

pub use self::{gzip::GzipFile, stream::StreamSearch};
use super::block::ByteSet;

/// How many encodings may lie on one another. Wrapped base64 in a JSON string takes three.
const MAX_DEPTH: usize = 5;
/// The longest that an encoded secret is taken to be. The broker looks for at most 1 KiB of a value.
const REACH: usize = 16 << 10;
/// A longer text is searched in overlapping windows, so that the decoded copies stay small.
const WINDOW: usize = 512 << 10;
/// gzip data within a text, as in a form, is unpacked to this many times the size of the text, within [`UNPACKED`].
const MAX_GZIP_RATIO: usize = 32;
const UNPACKED: Range<usize> = 1 << 20..4 << 20;
/// What each try at unpacking is charged at least, so that a text full of false starts takes no longer than another.
const GZIP_TRY: usize = 32 << 10;

/// The escapes that source code in JSON is full of: each one's letter, and the byte that it stands for.
const COMMON_ESCAPES: [(u8, u8); 5] = [(b'n', b'\n'), (b'r', b'\r'), (b't', b'\t'), (b'"', b'"'), (b'\\', b'\\')];

static IS_WORD_BYTE: LazyLock<[bool; 256]> = LazyLock::new(|| std::array::from_fn(|byte| is_word_byte(byte as u8)));

/// What to look for in one session's calls.
pub struct Search {
    finders: Vec<Arc<Finder>>,
    /// How many of them it began with. [`Self::renewed`] adds one.
    original_finders: usize,
    has_patterns: bool,
    placeholders: Vec<Arc<Placeholder>>,
    /// The names of the values and patterns that may leave.
    allowed: Vec<String>,
    /// The bytes that a secret can hold, in any encoding. No secret reaches across another byte.
    alphabet: [bool; 256],
    /// The length of the shortest secret, or of a word if that is less.
    shortest: usize,
    /// The letters of those [`COMMON_ESCAPES`] that stand for nothing in any secret. They are undone only
    /// where they end a wrapped line, or lie near another escape.
    dull_escapes: ByteSet,
}

/// A secret that was found. It holds the secret's name, and never its value.
#[derive(Clone, Debug, PartialEq)]
pub enum Leak {
    Value(Label),
    Pattern { name: &'static str, description: &'static str },
}

impl Search {
    pub fn new(
        finders: Vec<Arc<Finder>>,
        has_patterns: bool,
        placeholders: Vec<Arc<Placeholder>>,
        allowed: Vec<String>,
    ) -> Self {
        let mut alphabet = *IS_WORD_BYTE;
        for byte in finders.iter().flat_map(|finder| finder.unusual_bytes()).chain(b"%\\\r\n") {
            alphabet[usize::from(*byte)] = true;
        }
        let shortest = finders.iter().filter_map(|finder| finder.shortest()).fold(MIN_WORD_LENGTH, usize::min);
        let mut search = Self {
            original_finders: finders.len(),
            finders,
            has_patterns,
            placeholders,
            allowed,
            alphabet,
            shortest,
            dull_escapes: ByteSet::default(),
        };
        let dull = COMMON_ESCAPES.into_iter().filter(|(_, byte)| !search.is_in_value(*byte));
        search.dull_escapes = dull.map(|(letter, _)| letter).collect();
        search
    }

    /// For `explain`: the search for what must not go to `target`, or with no target for what must not be shown.
    pub fn without_session(watchlist: &Watchlist, target: Option<&Target>) -> Self {
        let settings = &watchlist.settings;
        Self::new(
            vec![watchlist.finder()],
            settings.patterns,
            Vec::new(),
            settings.names_allowed_at(target.map(|target| (&target.host, target.port))),
        )
    }

    /// A search for the values that this one began with, and for those of `newest`. `None` if that is no change.
    pub fn renewed(&self, newest: Arc<Finder>) -> Option<Self> {
        if self.finders.iter().any(|finder| Arc::ptr_eq(finder, &newest)) {
            return None;
        }
        let finders = [&self.finders[..self.original_finders], &[newest]].concat();
        let search = Self::new(finders, self.has_patterns, self.placeholders.clone(), self.allowed.clone());
        Some(Self { original_finders: self.original_finders, ..search })
    }

    /// Searches a text that is whole.
    pub fn find(&self, text: &[u8]) -> Option<Leak> {
        self.find_in_part(text)
            .or_else(|| text.starts_with(gzip::MAGIC).then(|| GzipFile::default().find(self, text))?)
    }

    /// How many bytes [`Self::find`] may have to search. A gzip file may be of any size.
    pub fn size_of_work(text: &[u8]) -> usize {
        if text.starts_with(gzip::MAGIC) { usize::MAX } else { text.len() }
    }

    fn find_in_part(&self, text: &[u8]) -> Option<Leak> {
        let mut may_unpack = text.len().saturating_mul(MAX_GZIP_RATIO).clamp(UNPACKED.start, UNPACKED.end);
        self.find_within(text, MAX_DEPTH, &mut may_unpack)
    }

    /// Searches `text`, and what lies under up to `depth` of its encodings.
    fn find_within(&self, text: &[u8], depth: usize, may_unpack: &mut usize) -> Option<Leak> {
        if text.len() < self.shortest {
            return None;
        }
        let window_at = |start: usize| &text[start..text.len().min(start + WINDOW + REACH)];
        let mut windows = (0..text.len()).step_by(WINDOW).map(window_at);
        let leak = windows.find_map(|window| self.find_in_window(window, depth, may_unpack));
        leak.or_else(|| self.find_in_gzip(text, depth.checked_sub(1)?, may_unpack))
    }

    fn find_in_window(&self, text: &[u8], depth: usize, may_unpack: &mut usize) -> Option<Leak> {
        let (words, wraps) = self.words_of(text);
        if let Some(leak) = self.find_as_written(text, &words) {
            return Some(leak);
        }
        let depth = depth.checked_sub(1)?;
        let mut find_in = |decoded: Vec<u8>| self.find_within(&decoded, depth, may_unpack);
        if !words.is_empty()
            && let Some(leak) = find_in(layers::from_base64(&words))
                .or_else(|| find_in(layers::from_hex(&words, (2 * self.shortest).min(32))))
        {
            return Some(leak);
        }
        find_in(self.unescaped_parts(text, wraps))
    }

    fn find_as_written(&self, text: &[u8], words: &[u8]) -> Option<Leak> {
        let counts = |label: &Label, found: &[u8]| self.counts(&label.name, found);
        for finder in &self.finders {
            if let Some(label) = finder.find_in_words(words, &counts).or_else(|| finder.find_in_text(text, &counts)) {
                return Some(Leak::Value(label.clone()));
            }
        }
        if !self.has_patterns || words.is_empty() {
            return None;
        }
        let pattern = patterns::find(words, |name, key| self.counts(name, key))?;
        Some(Leak::Pattern { name: pattern.name, description: &pattern.rules.description })
    }

    fn find_in_gzip(&self, text: &[u8], depth: usize, may_unpack: &mut usize) -> Option<Leak> {
        for start in layers::gzip_starts(text) {
            *may_unpack = may_unpack.checked_sub(GZIP_TRY)?;
            let mut unpacked = Vec::new();
            layers::from_gzip(&text[start..], *may_unpack, &mut unpacked);
            *may_unpack -= unpacked.len();
            if let Some(leak) = self.find_within(&unpacked, depth, may_unpack) {
                return Some(leak);
            }
        }
        None
    }

    /// A part of a placeholder is still a placeholder's: an escape or a line's end may have cut it.
    fn counts(&self, name: &str, found: &[u8]) -> bool {
        let is_in_placeholder = self.placeholder_texts().any(|placeholder| memmem::find(placeholder, found).is_some());
        !is_in_placeholder && !self.allowed.iter().any(|allowed| allowed == name)
    }

    /// The words that could be a secret or the base64 of one, a line for each and without placeholders. Also returns
    /// the places at which a word may go on in the next line.
    fn words_of(&self, text: &[u8]) -> (Vec<u8>, Vec<usize>) {
        let (mut words, mut wraps) = (Vec::new(), Vec::new());
        scan::words(text, (self.shortest * 4).div_ceil(3).min(MIN_WORD_LENGTH), &mut |Range { start, end }| {
            // The backslash shows that a first `n` is a line's end.
            let start = start - usize::from(text[..start].ends_with(b"\\"));
            words.extend_from_slice(&text[start..end]);
            words.push(b'\n');
            if end - start >= layers::MIN_WRAPPED_LINE
                && (layers::starts_with_escaped_line_end(&text[end..]) || layers::wrap_at(text, end).is_some())
            {
                wraps.push(end);
            }
        });
        for placeholder in self.placeholder_texts() {
            if placeholder.is_empty() || placeholder.len() > words.len() {
                continue;
            }
            let mut from = 0;
            while let Some(at) = memmem::find(&words[from..], placeholder) {
                from += at + placeholder.len();
                words[from - placeholder.len()..from].fill(b'\n');
            }
        }
        (words, wraps)
    }

    /// The stretches of `text` around its escapes and `wraps`, with those undone.
    fn unescaped_parts(&self, text: &[u8], mut places: Vec<usize>) -> Vec<u8> {
        scan::escapes(text, self.dull_escapes, &mut |at| {
            places.extend(layers::starts_with_escape(&text[at..]).then_some(at));
        });
        places.sort_unstable();
        let (mut decoded, mut done) = (Vec::new(), 0);
        for at in places {
            if at >= done {
                let start = at - self.run_length(text[done..at].iter().rev());
                done = at + self.run_length(text[at..].iter());
                if done - start > self.shortest {
                    layers::unescape(&text[start..done], &mut decoded);
                    decoded.push(0);
                }
            }
        }
        decoded
    }

    /// How many of the bytes in a row could be part of a secret.
    fn run_length<'a>(&self, bytes: impl Iterator<Item = &'a u8>) -> usize {
        bytes.take_while(|byte| self.alphabet[usize::from(**byte)]).count()
    }

    /// Whether a known value holds this byte, which is no word byte.
    fn is_in_value(&self, byte: u8) -> bool {
        self.finders.iter().any(|finder| finder.unusual_bytes().contains(&byte))
    }

    fn placeholder_texts(&self) -> impl Iterator<Item = &[u8]> {
        self.placeholders.iter().flat_map(|placeholder| placeholder.texts()).map(str::as_bytes)
    }
}

impl Leak {
    /// `part` says where it was found, as in "the body".
    pub fn refusal(&self, part: &str) -> Refusal {
        let rule = match self {
            Self::Value(Label { kind: LabelKind::Provider, .. }) => "leaks",
            Self::Value(_) => "leaks.files",
            Self::Pattern { .. } => "leaks.patterns",
        };
        Reason::SecretInRequest.refuse(format!("{part} holds {self}")).by_rule(rule)
    }
}

impl fmt::Display for Leak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Value(Label { kind: LabelKind::Provider, name }) => write!(f, "the secret of the provider `{name}`"),
            Self::Value(Label { kind: LabelKind::Variable, name }) => write!(f, "the value of `{name}`"),
            Self::Value(Label { kind: LabelKind::File, name }) => write!(f, "a value from the file `{name}`"),
            Self::Pattern { name, description } => write!(f, "what looks like {description} (the pattern `{name}`)"),
        }
    }
}
