//! Size classes with constant-time search: 32 to each power of two, and a bitmap of those in use.

use crate::units::ALIGNMENT;

const STEP_BITS: u32 = 5;
/// 64 bins a word. Twenty words reach 2^53 bytes, far beyond any range of addresses.
const WORDS: usize = 20;

/// The head of one list for each size class. The links live in the extents.
pub(crate) struct Bins<T> {
    /// Bit `w` is set exactly when `words[w]` is not zero.
    summary: u32,
    /// A bin's bit is set exactly when it has a head.
    words: [u64; WORDS],
    heads: [Option<T>; WORDS * 64],
}

/// Monotonic in `bytes`, so everything in a later bin is larger.
pub(crate) fn bin_of(bytes: u64) -> usize {
    let units = bytes / ALIGNMENT;
    let shift = (units | 1).ilog2().saturating_sub(STEP_BITS);
    ((u64::from(shift) << STEP_BITS) + (units >> shift)) as usize
}

impl<T: Copy> Bins<T> {
    pub fn new() -> Self {
        Bins { summary: 0, words: [0; WORDS], heads: [None; WORDS * 64] }
    }

    pub fn is_empty(&self) -> bool {
        self.summary == 0
    }

    pub fn head(&self, bin: usize) -> Option<T> {
        self.heads[bin]
    }

    pub fn set_head(&mut self, bin: usize, head: Option<T>) {
        let word = bin / 64;
        self.heads[bin] = head;
        // Without a branch, which churn would mispredict.
        let bits = self.words[word] & !(1 << (bin % 64)) | u64::from(head.is_some()) << (bin % 64);
        self.words[word] = bits;
        self.summary = self.summary & !(1 << word) | u32::from(bits != 0) << word;
    }

    /// The first bin in use at or after `bin`.
    pub fn first_from(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        let here = self.words[word] >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let later = self.summary >> (word + 1);
        (later != 0).then(|| {
            let word = word + 1 + later.trailing_zeros() as usize;
            word * 64 + self.words[word].trailing_zeros() as usize
        })
    }

    /// The last bin in use before `bin`.
    pub fn last_before(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        if let Some(bit) = (self.words[word] & ((1 << (bin % 64)) - 1)).checked_ilog2() {
            return Some(word * 64 + bit as usize);
        }
        let word = (self.summary & ((1 << word) - 1)).checked_ilog2()? as usize;
        Some(word * 64 + self.words[word].ilog2() as usize)
    }

    pub fn last(&self) -> Option<usize> {
        self.last_before(WORDS * 64 - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_rise_one_at_a_time() {
        for units in 1..100_000 {
            let step = bin_of((units + 1) * ALIGNMENT) - bin_of(units * ALIGNMENT);
            assert!(step <= 1, "at {units} units");
        }
        assert!(bin_of(1 << 52) < WORDS * 64 - 1);
    }

    #[test]
    fn searches_agree_with_a_scan() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bins = Bins::new();
        let mut used = std::collections::BTreeSet::new();
        for _ in 0..5_000 {
            let bin = random.usize(..WORDS * 64);
            if used.len() < 6 {
                used.insert(bin);
                bins.set_head(bin, Some(()));
            } else if let Some(&gone) = used.range(bin..).next() {
                used.remove(&gone);
                bins.set_head(gone, None);
            }
            let probe = random.usize(..WORDS * 64);
            assert_eq!(bins.first_from(probe), used.range(probe..).next().copied());
            assert_eq!(bins.last_before(probe), used.range(..probe).next_back().copied());
        }
    }
}
