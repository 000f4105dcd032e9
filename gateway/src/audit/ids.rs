//! The ids of requests and connections.

use std::{
    hash::{BuildHasher, RandomState},
    sync::atomic::{AtomicU64, Ordering},
};

const ROUNDS: u8 = 4;

/// Makes ids that never repeat within a process, and that look random.
///
/// A workload sees the ids of its refusals. From a plain counter it could tell how busy the other sessions are.
#[derive(Default)]
pub(super) struct Ids {
    counter: AtomicU64,
    /// A hash function with a random key.
    hasher: RandomState,
}

impl Ids {
    /// Sixteen hexadecimal digits: the counter after a Feistel network, which maps no two numbers to the same one.
    pub fn next(&self) -> String {
        let count = self.counter.fetch_add(1, Ordering::Relaxed);
        let (mut left, mut right) = ((count >> 32) as u32, count as u32);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ self.hasher.hash_one((round, right)) as u32);
        }
        format!("{:016x}", u64::from(left) << 32 | u64::from(right))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ids_are_distinct_and_do_not_count_up() {
        let ids = Ids::default();
        let texts: Vec<String> = (0..1000).map(|_| ids.next()).collect();
        assert!(texts.iter().all(|text| text.len() == 16));
        let numbers: Vec<u64> = texts.iter().map(|text| u64::from_str_radix(text, 16).unwrap()).collect();
        let steps: HashSet<u64> = numbers.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
        assert_eq!(steps.len(), 999);
        assert_eq!(numbers.iter().collect::<HashSet<_>>().len(), 1000);
    }
}
