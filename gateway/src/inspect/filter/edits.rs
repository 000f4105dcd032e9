//! The changes that the filter wants made to a body.

use std::{cmp::Reverse, ops::Range};

/// Spans of a body, each with the text that takes its place. There is at least one, and they are in order.
#[derive(Debug)]
pub struct Edits(Vec<(Range<usize>, String)>);

impl Edits {
    /// `None` if nothing changes.
    pub(super) fn new(cuts: Vec<Range<usize>>, insertions: Vec<(usize, String)>) -> Option<Self> {
        let cuts = cuts.into_iter().map(|span| (span, String::new()));
        let mut edits: Vec<_> = cuts.chain(insertions.into_iter().map(|(at, text)| (at..at, text))).collect();
        edits.sort_unstable_by_key(|(span, _)| (span.start, Reverse(span.end)));
        (!edits.is_empty()).then_some(Self(edits))
    }

    /// Changes the body that the filter has read.
    ///
    /// What comes before the first edit stays in place. That is most of a conversation, since clients put tools last.
    pub fn apply(&self, mut body: Vec<u8>) -> Vec<u8> {
        let kept = self.0.first().map_or(0, |(span, _)| span.start);
        let tail = body.split_off(kept);
        body.reserve_exact(tail.len() + self.0.iter().map(|(_, text)| text.len()).sum::<usize>());
        let mut done = kept;
        for (span, text) in &self.0 {
            // What starts earlier than that lies inside something that has gone.
            if span.start >= done {
                body.extend_from_slice(&tail[done - kept..span.start - kept]);
                body.extend_from_slice(text.as_bytes());
                done = span.end;
            }
        }
        body.extend_from_slice(&tail[done - kept..]);
        // The body is counted by its length, so it must not keep the room of what was cut.
        body.shrink_to_fit();
        body
    }
}
