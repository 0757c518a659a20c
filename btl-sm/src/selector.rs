//! Selecting among several methods for one job, by timing real work.
//!
//! The cheapest method is the one in use. Each of the others gets a trial now and then, since costs change while a
//! job runs. The worse it did last time, the longer it waits, so trials cost a third of a percent.

/// A method's cost is the least of this many samples in a row. The first meets the caches as another method has left
/// them, and any may be interrupted.
const SAMPLES_PER_ROUND: u32 = 3;
/// The best method does this much work for each unit that a trial is expected to lose.
const WORK_PER_LOSS: f32 = 300.0;
/// The expected loss is kept within these multiples of the best method's cost.
const LOSSES: [f32; 2] = [0.5, 30.0];
/// A method that has had no round waits for this much work, which repays its first trial.
const FIRST_WAIT: u32 = 300;

/// `N` methods, known by their indices.
#[derive(Clone)]
pub struct Selector<const N: usize> {
    costs: [f32; N],
    /// The work that others have done since each one's last round.
    waited: [u32; N],
    best: usize,
    current: usize,
    samples: u32,
    least: f32,
}

impl<const N: usize> Selector<N> {
    pub fn new(first_guess: usize) -> Self {
        let costs = [f32::INFINITY; N];
        Self { costs, waited: [0; N], best: first_guess, current: first_guess, samples: 0, least: f32::INFINITY }
    }

    /// The method to use now.
    #[inline(always)]
    pub fn current(&self) -> usize {
        self.current
    }

    #[inline(always)]
    pub fn is_trial(&self) -> bool {
        self.current != self.best
    }

    /// Takes a sample of the current method, which stands for `work` samples' worth.
    pub fn record(&mut self, cost: f32, work: u32) {
        self.waited = self.waited.map(|waited| waited.saturating_add(work));
        self.samples += 1;
        self.least = self.least.min(cost);
        if self.samples == SAMPLES_PER_ROUND {
            // A best method that has only met a bad moment must not wait long for its next chance.
            let most = if self.is_trial() { f32::INFINITY } else { 2.0 * self.costs[self.current] };
            self.costs[self.current] = self.least.min(most);
            self.waited[self.current] = 0;
            self.samples = 0;
            self.least = f32::INFINITY;
            self.best = (0..N).min_by(|&a, &b| self.costs[a].total_cmp(&self.costs[b])).unwrap_or(0);
            self.current = (0..N).find(|&method| method != self.best && self.is_due(method)).unwrap_or(self.best);
        }
    }

    fn is_due(&self, method: usize) -> bool {
        if self.costs[method].is_infinite() {
            return self.waited[method] >= FIRST_WAIT;
        }
        let loss = (self.costs[method] / self.costs[self.best] - 1.0).clamp(LOSSES[0], LOSSES[1]);
        self.waited[method] as f32 >= WORK_PER_LOSS * loss * SAMPLES_PER_ROUND as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean cost of the methods that it chooses, with noise and one sample in fifty far too high.
    fn mean(selector: &mut Selector<3>, costs: [f32; 3]) -> f32 {
        let mut rng = fastrand::Rng::with_seed(1);
        let sample = |_| {
            let cost = costs[selector.current()];
            selector.record(cost * if rng.u32(..50) == 0 { 100.0 } else { 1.0 + rng.f32() / 10.0 }, 1);
            cost
        };
        (0..100_000).map(sample).sum::<f32>() / 100_000.0
    }

    #[test]
    fn it_follows_the_cheapest_method_whether_the_best_worsens_or_another_improves() {
        let mut selector = Selector::new(0);
        for costs in [[8.0, 1.0, 2.0], [8.0, 5.0, 1.0], [1.0, 5.0, 1.5]] {
            let mean = mean(&mut selector, costs);
            assert!(mean < 1.04, "{mean} with {costs:?}");
        }
    }
}
