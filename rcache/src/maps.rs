//! What is mapped where, and sets of addresses.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// One line of the kernel's list.
pub struct Mapping {
    pub range: Range<usize>,
    /// It is private and anonymous. Other memory can lose its pages in silence, as a file's does when a hole is punched.
    pub is_anonymous: bool,
}

/// The mappings that hold `range`, in order.
pub fn around(range: &Range<usize>) -> Option<Vec<Mapping>> {
    let mut mappings = Vec::new();
    for line in BufReader::new(File::open("/proc/thread-self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let text = String::from_utf8_lossy(&line);
        let mut fields = text.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let start = usize::from_str_radix(start, 16).ok()?;
        let end = usize::from_str_radix(end, 16).ok()?;
        if end > range.start {
            let is_private = fields.next()?.ends_with('p');
            let inode = fields.nth(2)?;
            mappings.push(Mapping { range: start..end, is_anonymous: is_private && inode == "0" });
            if end >= range.end {
                return Some(mappings);
            }
        }
    }
    None
}

/// A set of addresses, as ranges that neither overlap nor touch: their ends by their starts.
#[derive(Default)]
pub struct Spans(BTreeMap<usize, usize>);

impl Spans {
    pub fn covers(&self, range: &Range<usize>) -> bool {
        self.0.range(..=range.start).next_back().is_some_and(|(_, &end)| range.end <= end)
    }

    pub fn add(&mut self, range: Range<usize>) {
        let whole = self.take_around(&range);
        self.0.insert(whole.start, whole.end);
    }

    pub fn remove(&mut self, range: &Range<usize>) {
        let whole = self.take_around(range);
        self.0.extend(
            [(whole.start, range.start), (range.end, whole.end)].into_iter().filter(|(start, end)| start < end),
        );
    }

    pub fn take(&mut self) -> impl Iterator<Item = Range<usize>> + use<> {
        std::mem::take(&mut self.0).into_iter().map(|(start, end)| start..end)
    }

    /// Removes the spans that overlap or touch `range`, and returns their union with it.
    fn take_around(&mut self, range: &Range<usize>) -> Range<usize> {
        let mut whole = range.clone();
        while let Some((&start, &end)) = self.0.range(..=range.end).next_back().filter(|(_, end)| **end >= range.start)
        {
            self.0.remove(&start);
            whole = whole.start.min(start)..whole.end.max(end);
        }
        whole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]
        #[test]
        fn spans_are_a_set(steps in proptest::collection::vec((proptest::bool::ANY, 0..30usize, 1..10usize), 0..40)) {
            let mut spans = Spans::default();
            let mut model = [false; 41];
            for (add, start, len) in steps {
                if add { spans.add(start..start + len) } else { spans.remove(&(start..start + len)) }
                model[start..start + len].fill(add);
                assert!((0..39).all(|at| spans.covers(&(at..at + 2)) == (model[at] && model[at + 1])));
            }
        }
    }
}
