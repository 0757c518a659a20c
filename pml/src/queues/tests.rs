use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Context, Rank, Tag};

thread_local!(static LOOKS: Cell<usize> = const { Cell::new(0) });

pub fn count_a_look() {
    LOOKS.set(LOOKS.get() + 1);
}

/// A pattern as its user would state it, so that the model shares no logic with the matcher.
#[derive(Clone, Copy, Debug)]
struct Wish {
    context: u32,
    source: Option<u32>,
    tag: Option<i64>,
    ignore: u64,
}

impl Wish {
    fn accepts(&self, (context, source, tag): (u32, u32, i64)) -> bool {
        let tag_fits = self.tag.map_or(tag >= 0, |wanted| (wanted ^ tag) as u64 & !self.ignore == 0);
        self.context == context && self.source.is_none_or(|wanted| wanted == source) && tag_fits
    }

    fn pattern(&self) -> Pattern {
        let context = Context(self.context);
        let source = self.source.map(Rank);
        match self.tag {
            Some(tag) => Pattern::ignoring(context, source, Tag(tag), self.ignore),
            None => Pattern::new(context, source, None),
        }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Arrive((u32, u32, i64)),
    Post(Wish),
    CancelReceive(usize),
    CancelMessage(usize),
}

/// With `masks` above 2 there are more distinct masks than indexes.
fn steps(masks: u64) -> impl Strategy<Value = Vec<Step>> {
    let wish = (0..2u32, prop::option::weighted(0.8, 0..4u32), prop::option::weighted(0.9, -2..16i64), 0..masks);
    let step = prop_oneof![
        8 => (0..2u32, 0..4u32, -2..16i64).prop_map(Step::Arrive),
        8 => wish.prop_map(|(context, source, tag, ignore)| Step::Post(Wish { context, source, tag, ignore })),
        1 => any::<usize>().prop_map(Step::CancelReceive),
        1 => any::<usize>().prop_map(Step::CancelMessage),
    ];
    prop::collection::vec(step, 0..600)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn matching_agrees_with_two_plain_lists(steps in (1..9u64).prop_flat_map(steps)) {
        let mut posted = Posted::default();
        let mut unexpected = Unexpected::default();
        let mut receives = Vec::<(Wish, usize, Slot)>::new();
        let mut messages = Vec::new();
        for (n, step) in steps.into_iter().enumerate() {
            match step {
                Step::Arrive(message @ (context, source, tag)) => {
                    let envelope = Envelope::new(Context(context), Rank(source), Tag(tag));
                    let expected = receives.iter().position(|(wish, ..)| wish.accepts(message));
                    let first = posted.take_first_if(envelope, |_| n % 2 == 0);
                    let taken = first.or_else(|| posted.find(envelope).map(|slot| posted.remove(slot)));
                    prop_assert_eq!(taken, expected.map(|at| receives.remove(at).1));
                    if expected.is_none() {
                        messages.push((message, n, unexpected.push(envelope, n)));
                    }
                }
                Step::Post(wish) => {
                    let expected = messages.iter().position(|(message, ..)| wish.accepts(*message));
                    let found = unexpected.find(&wish.pattern()).map(|slot| unexpected.remove(slot));
                    prop_assert_eq!(found, expected.map(|at| messages.remove(at).1));
                    if expected.is_none() {
                        receives.push((wish, n, posted.push(wish.pattern(), n)));
                    }
                }
                Step::CancelReceive(pick) if !receives.is_empty() => {
                    let (_, value, slot) = receives.remove(pick % receives.len());
                    prop_assert_eq!(posted.remove(slot), value);
                }
                Step::CancelMessage(pick) if !messages.is_empty() => {
                    let (_, value, slot) = messages.remove(pick % messages.len());
                    prop_assert_eq!(unexpected.remove(slot), value);
                }
                _ => {}
            }
        }
    }
}

/// Every hundredth receive takes any source.
fn pattern(n: u32) -> Pattern {
    Pattern::new(Context(0), (!n.is_multiple_of(100)).then_some(Rank(n)), Some(Tag(n.into())))
}

fn envelope(n: u32) -> Envelope {
    Envelope::new(Context(0), Rank(n), Tag(n.into()))
}

#[test]
fn a_match_looks_at_a_few_entries_however_deep_the_queue() {
    for depth in [1000, 100_000] {
        let mut posted = Posted::default();
        let mut unexpected = Unexpected::default();
        for n in 0..depth {
            posted.push(pattern(n), n);
            unexpected.push(envelope(n), n);
        }
        LOOKS.set(0);
        for n in (0..depth).rev() {
            assert_eq!(posted.find(envelope(n)).map(|slot| posted.remove(slot)), Some(n));
            assert_eq!(unexpected.find(&pattern(n)).map(|slot| unexpected.remove(slot)), Some(n));
        }
        assert!(LOOKS.get() < (5 + TRIED_FIRST) * depth as usize, "{} looks at depth {depth}", LOOKS.get());
    }
}
