//! Choosing among ways to do one thing, by timing real work.
//!
//! The cheapest way leads. Each of the others gets a trial now and then, since costs change while a
//! job runs. The worse it did last time, the longer it waits, so trials cost about a hundredth.

/// A way's cost is the least of this many samples in a row. The first meets the caches as another
/// way has left them, and any may be interrupted.
const SAMPLES_PER_ROUND: u32 = 3;
/// The leader does this much work for each unit that a trial is expected to lose.
const WORK_PER_LOSS: f32 = 100.0;
/// The expected loss is kept within these multiples of the leader's cost.
const LOSSES: [f32; 2] = [0.5, 30.0];
/// A way that has had no round waits for this much work, so that a few messages meet only the first guess.
const FIRST_WAIT: u32 = 30;

/// `N` ways, known by their indices.
#[derive(Clone)]
pub struct Contest<const N: usize> {
    costs: [f32; N],
    /// The work that others have done since each one's last round.
    waited: [u32; N],
    leader: usize,
    current: usize,
    samples: u32,
    least: f32,
}

impl<const N: usize> Contest<N> {
    pub fn new(first_guess: usize) -> Self {
        let (leader, current) = (first_guess, first_guess);
        Self { costs: [f32::INFINITY; N], waited: [0; N], leader, current, samples: 0, least: f32::INFINITY }
    }

    /// The way to use now.
    #[inline(always)]
    pub fn current(&self) -> usize {
        self.current
    }

    #[inline(always)]
    pub fn is_trial(&self) -> bool {
        self.current != self.leader
    }

    /// Takes a sample of the current way, which stands for `work` samples' worth.
    pub fn record(&mut self, cost: f32, work: u32) {
        self.waited = self.waited.map(|waited| waited.saturating_add(work));
        (self.samples, self.least) = (self.samples + 1, self.least.min(cost));
        if self.samples == SAMPLES_PER_ROUND {
            // A leader that has only met a bad moment must not wait long for its next chance.
            let most = if self.is_trial() { f32::INFINITY } else { 2.0 * self.costs[self.current] };
            (self.costs[self.current], self.waited[self.current]) = (self.least.min(most), 0);
            (self.samples, self.least) = (0, f32::INFINITY);
            self.leader = (0..N).min_by(|&a, &b| self.costs[a].total_cmp(&self.costs[b])).unwrap_or(0);
            self.current = (0..N).find(|&way| way != self.leader && self.is_due(way)).unwrap_or(self.leader);
        }
    }

    fn is_due(&self, way: usize) -> bool {
        if self.costs[way].is_infinite() {
            return self.waited[way] >= FIRST_WAIT;
        }
        let loss = (self.costs[way] / self.costs[self.leader] - 1.0).clamp(LOSSES[0], LOSSES[1]);
        self.waited[way] as f32 >= WORK_PER_LOSS * loss * SAMPLES_PER_ROUND as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean cost of the ways that it chooses, with noise and one sample in fifty far too high.
    fn mean(contest: &mut Contest<3>, costs: [f32; 3]) -> f32 {
        let mut rng = fastrand::Rng::with_seed(1);
        let sample = |_| {
            let cost = costs[contest.current()];
            contest.record(cost * if rng.u32(..50) == 0 { 100.0 } else { 1.0 + rng.f32() / 10.0 }, 1);
            cost
        };
        (0..100_000).map(sample).sum::<f32>() / 100_000.0
    }

    #[test]
    fn it_follows_the_cheapest_way_whether_the_leader_worsens_or_a_rival_improves() {
        let mut contest = Contest::new(0);
        for costs in [[8.0, 1.0, 2.0], [8.0, 5.0, 1.0], [1.0, 5.0, 1.5]] {
            let mean = mean(&mut contest, costs);
            assert!(mean < 1.04, "{mean} with {costs:?}");
        }
    }
}
