//! Allocates runs of pages from a region, because registering memory for each request is too slow.

const PAGE_BYTES: usize = 4096;
const PAGES_IN_WORD: usize = u64::BITS as usize;

/// Contiguous pages. Return them with [`PageAllocator::release`].
#[derive(Debug, Default)]
pub struct PageRun {
    first: u32,
    count: u32,
}

impl PageRun {
    #[inline]
    pub fn offset_bytes(&self) -> usize {
        self.first as usize * PAGE_BYTES
    }

    /// The length of its whole pages.
    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.count as usize * PAGE_BYTES
    }

    fn mask(&self) -> u64 {
        (((1u128 << self.count) - 1) as u64) << (self.first as usize % PAGES_IN_WORD)
    }
}

pub struct PageAllocator {
    /// A set bit for each free page. No run crosses from one word to the next.
    free: Box<[u64]>,
    /// No word before this has a free page.
    first_word: usize,
}

impl PageAllocator {
    pub const LONGEST_RUN_BYTES: usize = PAGES_IN_WORD * PAGE_BYTES;

    pub fn new(len_bytes: usize) -> Self {
        Self { free: vec![u64::MAX; len_bytes / Self::LONGEST_RUN_BYTES].into(), first_word: 0 }
    }

    /// Takes the lowest free run that is long enough, which keeps the pages in use few and in the
    /// CPU's cache.
    #[inline]
    pub fn take(&mut self, len_bytes: usize) -> Option<PageRun> {
        let count = len_bytes.div_ceil(PAGE_BYTES);
        if count == 0 {
            return Some(PageRun::default());
        }
        while *self.free.get(self.first_word)? == 0 {
            self.first_word += 1;
        }
        (self.first_word..self.free.len()).find_map(|word| {
            // This loop leaves a bit set in `starts` wherever `count` free pages begin.
            let (mut starts, mut found) = (self.free[word], 1);
            while found < count && starts != 0 {
                let step = found.min(count - found);
                (starts, found) = (starts.unbounded_shr(step as u32) & starts, found + step);
            }
            (starts != 0).then(|| {
                let first = (word * PAGES_IN_WORD) as u32 + starts.trailing_zeros();
                let run = PageRun { first, count: count as u32 };
                self.free[word] &= !run.mask();
                run
            })
        })
    }

    #[inline]
    pub fn release(&mut self, run: PageRun) {
        if run.count > 0 {
            let word = run.first as usize / PAGES_IN_WORD;
            self.free[word] |= run.mask();
            self.first_word = self.first_word.min(word);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_never_overlap_and_are_refused_only_when_none_fits() {
        const WORDS: usize = 4;
        let mut pages = PageAllocator::new(WORDS * PageAllocator::LONGEST_RUN_BYTES);
        let (mut used, mut held) = ([false; WORDS * PAGES_IN_WORD], Vec::<PageRun>::new());
        let range = |run: &PageRun| run.first as usize..(run.first + run.count) as usize;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            if !held.is_empty() && random.bool() {
                let run = held.swap_remove(random.usize(..held.len()));
                used[range(&run)].fill(false);
                pages.release(run);
                continue;
            }
            let most_bytes = PageAllocator::LONGEST_RUN_BYTES >> random.u32(..5);
            let len_bytes = random.usize(1..=most_bytes);
            let count = len_bytes.div_ceil(PAGE_BYTES);
            let mut places = used.chunks(PAGES_IN_WORD).flat_map(|word| word.windows(count));
            let fits = places.any(|place| !place.contains(&true));
            let run = pages.take(len_bytes);
            assert_eq!(run.is_some(), fits);
            if let Some(run) = run {
                assert!(run.size_bytes() >= len_bytes && !used[range(&run)].contains(&true));
                used[range(&run)].fill(true);
                held.push(run);
            }
        }
    }

    #[test]
    fn a_run_longer_than_the_longest_is_refused() {
        let mut pages = PageAllocator::new(2 * PageAllocator::LONGEST_RUN_BYTES);
        assert!(pages.take(PageAllocator::LONGEST_RUN_BYTES + 1).is_none());
        assert!(pages.take(PageAllocator::LONGEST_RUN_BYTES).is_some());
    }
}
