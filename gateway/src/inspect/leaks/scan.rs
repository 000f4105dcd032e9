//! The passes that touch every byte. They take 64 at a time, and pick out the little that the search looks at closely.

use std::{ops::Range, sync::LazyLock};

use fearless_simd::{Level, dispatch, prelude::*};
use keyweir_broker::leaks::is_word_byte;

use crate::inspect::block::{BLOCK, ByteSet, block_at};

static WORD_BYTES: LazyLock<ByteSet> = LazyLock::new(|| (0..=u8::MAX).filter(|byte| is_word_byte(*byte)).collect());
static HEX_DIGITS: LazyLock<ByteSet> = LazyLock::new(|| (0..=u8::MAX).filter(u8::is_ascii_hexdigit).collect());

/// Calls `visit` for each run of at least `min_length` word bytes. `min_length` is 8 to 32.
pub(super) fn words(text: &[u8], min_length: usize, visit: &mut dyn FnMut(Range<usize>)) {
    runs(text, *WORD_BYTES, min_length, visit);
}

/// The same for hexadecimal digits.
pub(super) fn hex_runs(text: &[u8], min_length: usize, visit: &mut dyn FnMut(Range<usize>)) {
    runs(text, *HEX_DIGITS, min_length, visit);
}

/// Calls `visit` for each `%`, and each backslash but those before a `dull` letter, whose escape is of no interest.
pub(super) fn escapes(text: &[u8], dull: ByteSet, visit: &mut dyn FnMut(usize)) {
    dispatch!(Level::new(), simd => find_escapes(simd, text, dull, visit));
}

fn runs(text: &[u8], members: ByteSet, min_length: usize, visit: &mut dyn FnMut(Range<usize>)) {
    dispatch!(Level::new(), simd => find_runs(simd, text, members, min_length, visit));
}

#[inline(always)]
fn find_escapes(simd: impl Simd, text: &[u8], dull: ByteSet, visit: &mut dyn FnMut(usize)) {
    for start in (0..text.len()).step_by(BLOCK) {
        let block = block_at(simd, text, start);
        let before_dull = dull.find_in(block_at(simd, text, start + 1));
        let mut bits = (block.simd_eq(b'\\').to_bitmask() & !before_dull) | block.simd_eq(b'%').to_bitmask();
        while bits != 0 {
            visit(start + bits.trailing_zeros() as usize);
            bits &= bits - 1;
        }
    }
}

#[inline(always)]
fn find_runs(simd: impl Simd, text: &[u8], members: ByteSet, min_length: usize, visit: &mut dyn FnMut(Range<usize>)) {
    // The length of the run that reaches the end of the previous block.
    let mut open = 0;
    // The zeros after the text end the last run.
    for start in (0..text.len() + 1).step_by(BLOCK) {
        let bits = members.find_in(block_at(simd, text, start));
        if bits == u64::MAX {
            open += BLOCK;
            continue;
        }
        let (first_length, last_length) = (bits.trailing_ones() as usize, bits.leading_ones() as usize);
        if open + first_length >= min_length {
            visit(start - open..start + first_length);
        }
        open = last_length;
        // These are the runs that touch neither end of the block.
        let inner = bits & (bits + 1) & (u64::MAX >> last_length);
        let mut starts = starts_of_long_runs(inner, min_length);
        while starts != 0 {
            let at = starts.trailing_zeros() as usize;
            let end = at + (inner >> at).trailing_ones() as usize;
            visit(start + at..start + end);
            starts &= u64::MAX << end;
        }
    }
}

/// The bits at which `length` set bits begin. `length` is 8 to 32.
#[inline(always)]
fn starts_of_long_runs(bits: u64, length: usize) -> u64 {
    let two = bits & bits >> 1;
    let four = two & two >> 2;
    let eight = four & four >> 4;
    let half = length.div_ceil(2).max(8);
    let halves = eight & eight >> (half - 8);
    halves & halves >> (length - half)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_words_are_those_that_a_plain_loop_finds(
            parts in prop::collection::vec((any::<u8>(), 1..70_usize), 0..20),
            min_length in 8..=32_usize,
        ) {
            let text: Vec<u8> = parts.into_iter().flat_map(|(byte, count)| vec![byte; count]).collect();
            let mut found = Vec::new();
            words(&text, min_length, &mut |word| found.push(&text[word]));
            let expected = text.split(|byte| !is_word_byte(*byte)).filter(|word| word.len() >= min_length);
            prop_assert_eq!(found, expected.collect::<Vec<_>>());
        }
    }
}
