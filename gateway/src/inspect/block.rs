//! 64 bytes of a text as one vector, for the passes that touch every byte.
//!
//! `dispatch!` compiles such a pass for each kind of processor, and picks one as it runs. That reaches only the code
//! that is inlined into the pass, so each function that takes a vector is `#[inline(always)]`.

use fearless_simd::{prelude::*, u8x16, u8x64};

/// As many bytes as a `u64` has bits, so that a test of each byte gives one number. Its lowest bit is for the first.
pub const BLOCK: usize = u64::BITS as usize;

/// For each value of a byte's high four bits, its bit in a [`ByteSet`]. Beyond ASCII there is none.
const BIT_OF_HIGH_HALF: [u8; 16] = [1, 2, 4, 8, 16, 32, 64, 128, 0, 0, 0, 0, 0, 0, 0, 0];

/// A set of ASCII bytes. A byte's low four bits choose an entry, and its high four a bit of that.
///
/// A processor looks up a whole vector in a table of 16 entries at once, so the set's size costs nothing.
#[derive(Clone, Copy, Default)]
pub struct ByteSet([u8; 16]);

/// The block that starts at `at`. Past the end of the text it has zeros.
#[inline(always)]
pub fn block_at<S: Simd>(simd: S, text: &[u8], at: usize) -> u8x64<S> {
    match text.get(at..at + BLOCK) {
        Some(bytes) => u8x64::from_slice(simd, bytes),
        None => u8x64::load_array(simd, padded(text.get(at..).unwrap_or_default())),
    }
}

impl ByteSet {
    /// One bit for each byte of the block that is in the set.
    #[inline(always)]
    pub fn find_in<S: Simd>(self, block: u8x64<S>) -> u64 {
        let entries = look_up(self.0, block & 0xf);
        let bits = look_up(BIT_OF_HIGH_HALF, block >> 4);
        !(entries & bits).simd_eq(0).to_bitmask()
    }
}

/// A byte beyond ASCII is left out.
impl FromIterator<u8> for ByteSet {
    fn from_iter<I: IntoIterator<Item = u8>>(bytes: I) -> Self {
        let mut entries = [0; 16];
        for byte in bytes {
            entries[usize::from(byte & 0xf)] |= BIT_OF_HIGH_HALF[usize::from(byte >> 4)];
        }
        Self(entries)
    }
}

#[inline(always)]
fn look_up<S: Simd>(table: [u8; 16], indices: u8x64<S>) -> u8x64<S> {
    u8x64::block_splat(u8x16::load_array(indices.simd, table)).swizzle_dyn_within_blocks(indices)
}

#[cold]
fn padded(rest: &[u8]) -> [u8; BLOCK] {
    let mut bytes = [0; BLOCK];
    bytes[..rest.len()].copy_from_slice(rest);
    bytes
}

#[cfg(test)]
mod tests {
    use fearless_simd::{Level, dispatch};

    use super::*;

    #[test]
    fn a_set_finds_its_own_bytes_and_no_other_on_the_oldest_processors_too() {
        let text: Vec<u8> = (0..=u8::MAX).collect();
        for level in [Level::new(), Level::baseline()] {
            for member in 0..=127 {
                let set = ByteSet::from_iter([member]);
                let found =
                    [0, 64, 128, 192].map(|at| dispatch!(level, simd => set.find_in(block_at(simd, &text, at))));
                let mut expected = [0; 4];
                expected[usize::from(member) / BLOCK] = 1 << (usize::from(member) % BLOCK);
                assert_eq!(found, expected, "{member}");
            }
        }
    }
}
