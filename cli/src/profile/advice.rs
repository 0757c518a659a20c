//! What might make a job faster, where its figures point to something.

use super::report::Job;
use super::summary::percent;

/// Waiting is worth advice above this share of the time.
const MUCH_WAITING: f64 = 0.05;

pub fn for_job(job: &Job) -> Vec<String> {
    let mut advice = Vec::new();
    let sends = job.sent().messages.max(1) as f64;
    let of_sends = |count: u64| count as f64 / sends;
    let waits_much = job.share(job.times(None).waiting) > MUCH_WAITING;
    if job.is_oversubscribed {
        advice.push(
            "Ranks share CPUs, so waiting includes the turns of the others. Run no more ranks than cores.".into(),
        );
    } else if let Some(rank) = job.late().next().filter(|_| waits_much) {
        advice.push(format!("Rank {} arrives late. No parameter helps with that: give it less work.", rank.rank));
    }
    if let share @ 0.01.. = of_sends(job.counter("starved_sends")) {
        advice.push(format!(
            "{} of the sends had no credit, and waited for their receives. Raise pml_peer_credit and pml_total_credit.",
            percent(share)
        ));
    }
    for (name, transport) in job.transports.iter().filter(|_| waits_much) {
        if let share @ 0.2.. = of_sends(transport.just_over_eager_limit) {
            advice.push(format!(
                "{} of the sends are a little too long to go ahead of their receives. Try btl_{name}_eager_limit at four \
                 times its value.",
                percent(share)
            ));
        }
    }
    if job.counter("rcache_fallbacks") > 0 {
        advice.push(
            "Some buffers could not be registered, and were copied. Raise `ulimit -l` and rcache_size_limit.".into(),
        );
    }
    let misses = job.counter("rcache_misses");
    if misses > job.counter("rcache_hits") && misses > 100 * job.ranks.len() as u64 {
        advice.push("Most long messages were registered anew. Reuse their buffers, and check mpi_leave_pinned.".into());
    }
    advice
}
