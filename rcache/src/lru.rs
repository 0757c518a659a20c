//! The regions that nobody uses, in the order in which they were last used.

/// A circular list of small numbers. Place 0 is its head, and number `n` is at place `n + 1`.
pub struct Lru(Vec<Neighbours>);

#[derive(Clone, Copy, Default)]
struct Neighbours {
    older: u32,
    newer: u32,
}

impl Lru {
    pub fn new() -> Self {
        Self(vec![Neighbours::default()])
    }

    pub fn oldest(&self) -> Option<usize> {
        (self.0[0].newer as usize).checked_sub(1)
    }

    /// Adds one that is not in the list, as the newest.
    #[inline]
    pub fn push(&mut self, number: usize) {
        let place = number + 1;
        let newest = self.0[0].older;
        if place >= self.0.len() {
            self.0.resize(place + 1, Neighbours::default());
        }
        self.0[place] = Neighbours { older: newest, newer: 0 };
        self.0[newest as usize].newer = place as u32;
        self.0[0].older = place as u32;
    }

    /// Removes one that is in the list.
    #[inline]
    pub fn remove(&mut self, number: usize) {
        let Neighbours { older, newer } = self.0[number + 1];
        self.0[older as usize].newer = newer;
        self.0[newer as usize].older = older;
    }
}
