//! Turns a real secret that comes back in a reply into its placeholder.

mod encodings;
mod sieve;

use std::{
    borrow::Cow,
    sync::{Arc, Weak},
};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use bytes::Bytes;
use parking_lot::Mutex;
use zeroize::Zeroizing;

use self::{
    encodings::encodings,
    sieve::{OPENING, Sieve},
};
use crate::{Secret, secret::MIN_SECRET_LENGTH};

/// A comparison takes longer only for a guess that is right in this many more bytes.
const COMPARED_AT_ONCE: usize = 32;

/// A secret in one encoding, and the placeholder in the same.
type Form = (Zeroizing<Vec<u8>>, Vec<u8>);

pub struct Scrubber {
    sieve: Sieve,
    /// Sorted.
    forms: Vec<Form>,
    shortest: usize,
    longest: usize,
    keeps_length: bool,
    /// The last result of [`Self::join`] that had this one as its first part, since building it takes a while.
    joined: Mutex<Option<Joined>>,
}

struct Joined {
    parts: Vec<Weak<Scrubber>>,
    whole: Arc<Scrubber>,
}

/// Scrubs a body that comes in pieces. It holds back only a tail that could begin a secret.
pub struct Stream {
    scrubber: Arc<Scrubber>,
    keep_length: bool,
    held: Vec<u8>,
    has_found_secret: bool,
}

impl Scrubber {
    pub fn new(pairs: &[(Secret, &str)]) -> Self {
        let mut forms = Vec::new();
        for (secret, placeholder) in pairs.iter().filter(|(secret, _)| secret.expose().len() >= MIN_SECRET_LENGTH) {
            let both = encodings(secret.expose()).into_iter().zip(encodings(placeholder.as_bytes()));
            forms.extend(both.map(|(real, stand_in)| (Zeroizing::new(real), stand_in)));
        }
        Self::from_forms(forms)
    }

    /// One scrubber that finds the secrets of all the `parts`, or `None` if there are none.
    pub fn join(mut parts: Vec<Arc<Self>>) -> Option<Arc<Self>> {
        if parts.len() < 2 {
            return parts.pop();
        }
        let mut kept = parts[0].joined.lock();
        let is_current = |kept: &&Joined| kept.parts.iter().map(Weak::as_ptr).eq(parts.iter().map(Arc::as_ptr));
        if let Some(kept) = kept.as_ref().filter(is_current) {
            return Some(kept.whole.clone());
        }
        let whole = Arc::new(Self::from_forms(parts.iter().flat_map(|part| part.forms.clone()).collect()));
        *kept = Some(Joined { parts: parts.iter().map(Arc::downgrade).collect(), whole: whole.clone() });
        Some(whole)
    }

    fn from_forms(mut forms: Vec<Form>) -> Self {
        forms.sort_by(|a, b| a.0.cmp(&b.0));
        forms.dedup_by(|a, b| a.0 == b.0);
        forms.shrink_to_fit();
        let sieve = Sieve::new(forms.iter().map(|(real, _)| &real[..]));
        let longest = forms.iter().map(|(real, _)| real.len()).max().unwrap_or(0);
        let shortest = forms.iter().map(|(real, _)| real.len()).min().unwrap_or(usize::MAX);
        let keeps_length = forms.iter().all(|(real, stand_in)| real.len() == stand_in.len());
        Self { sieve, forms, shortest, longest, keeps_length, joined: Mutex::default() }
    }

    /// Cuts or pads each placeholder to its secret's length, wherever it is found.
    pub(crate) fn fitted(mut self) -> Self {
        self.forms.iter_mut().for_each(|(real, stand_in)| stand_in.resize(real.len(), b'x'));
        Self { keeps_length: true, ..self }
    }

    /// Whether scrubbing leaves every text as long as it was.
    pub fn keeps_length(&self) -> bool {
        self.keeps_length
    }

    /// With `keep_length`, the placeholder is cut or padded to the secret's length, as binary formats need.
    pub fn scrub<'a>(&self, text: &'a [u8], keep_length: bool) -> Cow<'a, [u8]> {
        if text.len() < self.shortest {
            return text.into();
        }
        self.scrub_before(text, text.len(), keep_length).0
    }

    /// With `keep_length`, as in [`Self::scrub`].
    pub fn stream(self: &Arc<Self>, keep_length: bool) -> Stream {
        Stream { scrubber: self.clone(), keep_length, held: Vec::new(), has_found_secret: false }
    }

    /// Scrubs up to `end`, or to the end of a secret that starts before it. Also returns how far that was.
    fn scrub_before<'a>(&self, text: &'a [u8], mut end: usize, keep_length: bool) -> (Cow<'a, [u8]>, usize) {
        let (mut clean, mut done) = (Vec::new(), 0);
        for start in self.sieve.starts(text) {
            if start >= end {
                break;
            }
            let Some((real, stand_in)) = self.form_at(&text[start..]).filter(|_| start >= done) else { continue };
            clean.extend_from_slice(&text[done..start]);
            let length = clean.len() + real.len();
            clean.extend_from_slice(stand_in);
            if keep_length {
                clean.resize(length, b'x');
            }
            done = start + real.len();
            if done > end {
                end = self.open_tail(text, done);
            }
        }
        if done == 0 {
            return (text[..end].into(), end);
        }
        clean.extend_from_slice(&text[done..end]);
        (clean.into(), end)
    }

    /// The longest that `text` starts with.
    fn form_at(&self, text: &[u8]) -> Option<&Form> {
        self.opening_like(text).filter(|(real, _)| starts_with_secret(text, real)).last()
    }

    /// The forms whose opening agrees with `text`, as far as that goes.
    fn opening_like(&self, text: &[u8]) -> impl Iterator<Item = &Form> {
        let opening = &text[..text.len().min(OPENING)];
        let first = self.forms.partition_point(|(real, _)| real[..opening.len()] < *opening);
        self.forms[first..].iter().take_while(move |(real, _)| real.starts_with(opening))
    }

    /// Where, at or after `from`, the earliest tail starts that more bytes might turn into a secret. Holding back just
    /// the true beginnings would let a workload guess a secret byte by byte.
    fn open_tail(&self, text: &[u8], from: usize) -> usize {
        let window = &text[from.max(text.len().saturating_sub(self.longest))..];
        let run = window.iter().rev().take_while(|byte| self.sieve.may_hold(**byte)).count();
        (text.len() - run..text.len())
            .find(|start| self.opening_like(&text[*start..]).next().is_some())
            .unwrap_or(text.len())
    }
}

impl Stream {
    pub fn has_found_secret(&self) -> bool {
        self.has_found_secret
    }

    /// The length of the tail that is held back.
    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn push(&mut self, piece: Bytes, is_last: bool) -> Bytes {
        let text = if self.held.is_empty() { piece } else { [&self.held, &piece[..]].concat().into() };
        let end = if is_last { text.len() } else { self.scrubber.open_tail(&text, 0) };
        let (clean, end) = self.scrubber.scrub_before(&text, end, self.keep_length);
        self.held.clear();
        self.held.extend_from_slice(&text[end..]);
        self.has_found_secret |= matches!(clean, Cow::Owned(_));
        match clean {
            Cow::Borrowed(_) => text.slice(..end),
            Cow::Owned(clean) => clean.into(),
        }
    }
}

/// Compares in a time that says nothing of where in each [`COMPARED_AT_ONCE`] bytes the first difference is.
pub(crate) fn starts_with_secret(text: &[u8], secret: &[u8]) -> bool {
    let same = |(own, other): (&[u8], &[u8])| verify_slices_are_equal(own, other).is_ok();
    let found = text.get(..secret.len());
    found.is_some_and(|found| secret.chunks(COMPARED_AT_ONCE).zip(found.chunks(COMPARED_AT_ONCE)).all(same))
}
