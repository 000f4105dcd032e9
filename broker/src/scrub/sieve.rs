//! Rules out most of a text as the start of a secret.
//!
//! A workload can choose what an origin echoes, and watch what is held back or how long it takes. So the sieve knows
//! no more than the workload may learn: each pattern's opening, the lengths, and any unusual bytes.

use std::ops::Range;

/// The length of a sample, and so of the shortest pattern.
pub(super) const SAMPLE: usize = crate::secret::MIN_SECRET_LENGTH;
/// How many of a pattern's first bytes the sieve knows.
pub(super) const OPENING: usize = 3;
const USUAL_MARKS: &[u8] = b"-_+/=%.\\";
/// The bit of each byte of a sample that ASCII leaves unset.
const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; SAMPLE]);

pub(super) struct Sieve {
    /// Samples lie so close that every occurrence of a pattern holds one whole.
    step: usize,
    alphabet: [bool; 256],
    /// Whether the alphabet is all ASCII. One test then rules out nearly every sample of a binary file.
    is_ascii: bool,
    /// A Bloom filter.
    openings: [u64; 64],
}

impl Sieve {
    pub fn new<'a>(patterns: impl Iterator<Item = &'a [u8]> + Clone) -> Self {
        let step = patterns.clone().map(|pattern| pattern.windows(SAMPLE).len()).min().unwrap_or(usize::MAX).max(1);
        let is_usual = |byte: u8| byte.is_ascii_alphanumeric() || USUAL_MARKS.contains(&byte);
        let alphabet = std::array::from_fn(|byte| is_usual(byte as u8));
        let mut sieve = Self { step, alphabet, is_ascii: patterns.clone().all(<[u8]>::is_ascii), openings: [0; 64] };
        for pattern in patterns {
            pattern.iter().for_each(|byte| sieve.alphabet[usize::from(*byte)] = true);
            if let Some((word, bits)) = pattern.first_chunk().map(place) {
                sieve.openings[word] |= bits;
            }
        }
        sieve
    }

    /// Every place at which a pattern starts, and a few others, in order.
    pub fn starts(&self, text: &[u8]) -> impl Iterator<Item = usize> {
        let mut next = self.step - 1;
        let next_stretch = move || -> Option<Range<usize>> {
            loop {
                let (at, sample) = (next, text.get(next..)?.first_chunk::<SAMPLE>()?);
                next += self.step;
                if self.is_ascii && u64::from_ne_bytes(*sample) & HIGH_BITS != 0 {
                    continue;
                }
                if sample.iter().fold(true, |all, byte| all & self.may_hold(*byte)) {
                    return Some(at + 1 - self.step..at + 1);
                }
            }
        };
        let may_open = |start: &usize| {
            text[*start..].first_chunk().map(place).is_some_and(|(word, bits)| self.openings[word] & bits == bits)
        };
        std::iter::from_fn(next_stretch).flat_map(move |stretch| stretch.filter(may_open))
    }

    pub fn may_hold(&self, byte: u8) -> bool {
        self.alphabet[usize::from(byte)]
    }
}

/// Four bytes are one load; the fourth is shifted out.
fn place(start: &[u8; OPENING + 1]) -> (usize, u64) {
    let hash = (u32::from_le_bytes(*start) << 8).wrapping_mul(0x9e37_79b1);
    ((hash >> 26) as usize, 1 << (hash >> 20 & 63) | 1 << (hash >> 14 & 63))
}
