//! Finds the end of a JSON string, and checks its escapes, 64 bytes at a time.
//!
//! Nearly all of a conversation is strings, and source code has an escape on every line. So a block's bytes become
//! bits of a number, and the usual escapes are checked all at once.

use fearless_simd::{Level, dispatch, prelude::*};

use crate::inspect::block::{BLOCK, block_at};

/// The bits of the bytes at the places 0, 2, 4 and so on.
const EVEN_PLACES: u64 = 0x5555_5555_5555_5555;

/// The place after the closing quote of the string whose content starts at `start`, or else the place of its fault.
#[inline]
pub(super) fn string_end(text: &[u8], start: usize) -> Result<usize, usize> {
    dispatch!(Level::new(), simd => find_end(simd, text, start))
}

#[inline(always)]
fn find_end(simd: impl Simd, text: &[u8], start: usize) -> Result<usize, usize> {
    let mut at = start;
    // 1 if the block before ended with the backslash of an escape.
    let mut carry = 0;
    loop {
        let block = block_at(simd, text, at);
        let quotes = block.simd_eq(b'"').to_bitmask();
        let backslashes = block.simd_eq(b'\\').to_bitmask();
        // The zeros past the end of the text are among these, so they end a string as a fault.
        let controls = block.simd_le(0x1f).to_bitmask();
        let usual_letters = (block.simd_eq(b'n') | block.simd_eq(b't')).to_bitmask();

        let escapes = escape_starts(backslashes & !carry);
        let escaped = escapes << 1 | carry;
        let ends = (quotes & !escaped) | controls;
        let up_to_the_end = ends ^ ends.wrapping_sub(1);

        let mut unchecked = escaped & up_to_the_end & !(quotes | backslashes | usual_letters);
        while unchecked != 0 {
            let letter = at + unchecked.trailing_zeros() as usize;
            if !is_rare_escape(text.get(letter..).unwrap_or_default()) {
                return Err(letter - 1);
            }
            unchecked &= unchecked - 1;
        }

        if ends != 0 {
            let end = at + ends.trailing_zeros() as usize;
            return if text.get(end) == Some(&b'"') { Ok(end + 1) } else { Err(end) };
        }
        carry = escapes >> (BLOCK - 1);
        at += BLOCK;
    }
}

/// The backslashes that begin an escape. In a run of them, every second one is itself escaped.
#[inline(always)]
fn escape_starts(backslashes: u64) -> u64 {
    let run_starts = backslashes & !(backslashes << 1);
    // Adding a run's first bit carries through the whole run, and so clears it.
    let in_odd_runs = backslashes & backslashes.wrapping_add(run_starts & EVEN_PLACES);
    let in_even_runs = backslashes & !in_odd_runs;
    (in_even_runs & EVEN_PLACES) | (in_odd_runs & !EVEN_PLACES)
}

/// Whether `text`, which follows a backslash, starts with one of the other escapes that JSON has.
fn is_rare_escape(text: &[u8]) -> bool {
    match text {
        [b'/' | b'b' | b'f' | b'r', ..] => true,
        [b'u', a, b, c, d, ..] => [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use serde::de::IgnoredAny;

    use super::*;

    const PIECES: [&str; 14] =
        ["a", "é", "n", "\\", "\\\\", "\\\\\\\\", "\\\"", "\\n", "\\t", "\\r", "\\u00e9", "\\u00", "\"", "\n"];

    proptest! {
        #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        /// The padding moves each piece across the edge between two blocks.
        #[test]
        fn a_string_ends_where_serde_json_ends_it(
            padding in 50..130usize,
            pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..12),
        ) {
            let text = format!("\"{}{}\"", "a".repeat(padding), pieces.concat());
            let mut values = serde_json::Deserializer::from_str(&text).into_iter::<IgnoredAny>();
            let expected = values.next().unwrap().ok().map(|_| values.byte_offset());
            prop_assert_eq!(string_end(text.as_bytes(), 1).ok(), expected, "{}", text);
        }
    }
}
