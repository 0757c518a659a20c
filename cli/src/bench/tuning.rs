//! Which values of a sweep have beaten the present ones by more than the noise.
//!
//! A round runs every combination once, so its runs meet the same load on the machine, and are compared only with each other.

use super::results::{Run, median};

/// With fewer rounds, one run beats another too often by chance.
pub const FEWEST_ROUNDS: u16 = 3;

/// One combination of values.
pub struct Candidate {
    /// Each parameter with its text, as far as that differs from the present value.
    pub changes: Vec<(String, String)>,
    /// In each round: the geometric mean of its times.
    pub times: Vec<f64>,
}

pub fn mean_time(run: &Run) -> f64 {
    let logarithms = Vec::from_iter(run.tables.iter().flat_map(|table| &table.rows).map(|row| row.time().ln()));
    (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
}

impl Candidate {
    /// Its median speed as a multiple of `other`'s, if it has won every round, and by more than the rounds differ.
    fn lead_over(&self, other: &Self) -> Option<f64> {
        let speeds = Vec::from_iter(self.times.iter().zip(&other.times).map(|(own, other)| other / own));
        let (least, most) = speeds.iter().fold((f64::MAX, 0.0f64), |(least, most), &it| (least.min(it), most.max(it)));
        let speed = median(speeds);
        (least > 1.0 && speed - 1.0 > (most - least) / 2.0).then_some(speed)
    }
}

/// The candidate to take instead of `present`, and its lead. A change is made only if it counts for something itself.
fn winner<'a>(present: &Candidate, candidates: &'a [Candidate]) -> Option<(&'a Candidate, f64)> {
    let leaders = Vec::from_iter(candidates.iter().filter_map(|it| Some((it, it.lead_over(present)?))));
    let &(fastest, _) = leaders.iter().max_by(|one, other| one.1.total_cmp(&other.1))?;
    let as_good = leaders.into_iter().filter(|(candidate, _)| fastest.lead_over(candidate).is_none());
    as_good.min_by(|one, other| one.0.changes.len().cmp(&other.0.changes.len()).then(other.1.total_cmp(&one.1)))
}

/// The winner as a parameter file. The first of `candidates` has the present values.
pub fn parameter_file(candidates: &[Candidate]) -> String {
    let (present, others) = candidates.split_first().expect("the present values have run");
    match winner(present, others).filter(|(winner, _)| !winner.changes.is_empty()) {
        None => "# No value has beaten the present ones by more than the noise.\n".into(),
        Some((Candidate { changes, times }, speed)) => {
            let lines = String::from_iter(changes.iter().map(|(name, text)| format!("{name} = {text}\n")));
            format!("# These have won each of {} rounds, with {speed:.2} times the speed.\n{lines}", times.len())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(candidates: &[(&str, [f64; 3])]) -> Vec<String> {
        let candidate = |&(names, times): &(&str, [f64; 3])| Candidate {
            changes: names.chars().map(|name| (name.into(), "1".into())).collect(),
            times: times.into(),
        };
        let all = Vec::from_iter([("", [10.0, 20.0, 10.0])].iter().chain(candidates).map(candidate));
        parameter_file(&all).lines().skip(1).map(Into::into).collect()
    }

    #[test]
    fn a_value_wins_only_beyond_the_noise_and_takes_no_idle_one_along() {
        assert!(chosen(&[("a", [5.0, 21.0, 5.0]), ("b", [9.9, 19.9, 7.0])]).is_empty());
        assert_eq!(chosen(&[("a", [8.0, 16.0, 8.0]), ("ab", [7.9, 16.1, 7.9]), ("b", [10.0, 20.0, 9.9])]), ["a = 1"]);
        assert_eq!(chosen(&[("a", [8.0, 16.0, 8.0]), ("ab", [6.0, 12.0, 6.1])]), ["a = 1", "b = 1"]);
    }
}
