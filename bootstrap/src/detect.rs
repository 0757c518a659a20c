//! Which launcher has started this process.

use std::env;
use std::sync::atomic::{AtomicBool, Ordering};

use estafet_mca::Settings;

use crate::alone::Alone;
use crate::{Error, LAUNCHER, Launcher, TIMEOUT, inherited, pmi, pmix, run};

/// Each launcher's variables for the rank and for the size of the job, those of inner launchers first.
pub(crate) const PLACE_VARIABLES: [[&str; 2]; 4] = [
    [run::RANK_VARIABLE, run::SIZE_VARIABLE],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

/// The same among the ranks on one host. Slurm's second is a plain number only in a job on one host.
const LOCAL_PLACE_VARIABLES: [[&str; 2]; 4] = [
    [run::RANK_VARIABLE, run::SIZE_VARIABLE],
    ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    ["SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Run,
    Pmix,
    Pmi,
    Alone,
    /// A launcher has started several ranks, and gives them no key-value store. The field is the remedy.
    NoExchange(&'static str),
}

/// A launcher that runs inside another passes on the outer one's variables, so the inner one must come first.
fn kind(choice: &str, variable: impl Fn(&str) -> Option<String>) -> Kind {
    let has = |name| variable(name).is_some();
    match choice {
        _ if has(run::VARIABLE) => Kind::Run,
        "pmix" => Kind::Pmix,
        "pmi" => Kind::Pmi,
        "none" => Kind::Alone,
        _ if has("PMIX_NAMESPACE") && (has("OMPI_COMM_WORLD_SIZE") || !has(pmi::VARIABLE)) => Kind::Pmix,
        _ if has(pmi::VARIABLE) => Kind::Pmi,
        _ if has("PMI_PORT") => Kind::NoExchange("leave out its option -pmi-port"),
        _ if variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1") => {
            Kind::NoExchange("give srun --mpi=pmix or --mpi=pmi2")
        }
        _ => Kind::Alone,
    }
}

fn detected(settings: &Settings) -> Kind {
    kind(settings.get(&LAUNCHER), |name| env::var(name).ok())
}

/// Whether a launcher has started this process as a rank.
pub fn is_launched(settings: &Settings) -> bool {
    detected(settings) != Kind::Alone
}

/// This process's rank and the size of its job, for the messages of one that cannot ask its launcher.
pub fn apparent_place() -> Option<(usize, usize)> {
    PLACE_VARIABLES.into_iter().find_map(|[rank, size]| inherited::number(rank).zip(inherited::number(size)))
}

/// This process's number among the ranks on its host, and how many those are, as far as its launcher's variables tell.
pub fn local_place() -> (Option<usize>, Option<usize>) {
    let of_launcher = |[rank, size]: [&str; 2]| Some((Some(inherited::number(rank)?), inherited::number(size)));
    LOCAL_PLACE_VARIABLES.into_iter().find_map(of_launcher).unwrap_or_default()
}

pub fn launcher(settings: &Settings) -> Result<Box<dyn Launcher>, Error> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let kind = detected(settings);
    let timeout = settings.get(&TIMEOUT);
    let alternative = match kind {
        Kind::Run => format!("unset {}", run::VARIABLE),
        _ => "set bootstrap_launcher to none".into(),
    };
    let refuse = |why: &str| Error(format!("{why}. To run this program as a job of its own, {alternative}"));
    let launcher: Result<Box<dyn Launcher>, String> = match kind {
        Kind::Alone => return Ok(Box::new(Alone::default())),
        Kind::NoExchange(remedy) => Err(format!("the launcher gives its ranks no way to find each other; {remedy}")),
        // Relaxed: the flag guards no other memory.
        _ if JOINED.swap(true, Ordering::Relaxed) => Err("a rank can join its launcher's job only once".into()),
        Kind::Run => run::Run::inherit().map(|it| Box::new(it) as _),
        Kind::Pmi => pmi::Pmi::inherit(timeout).map(|it| Box::new(it) as _),
        Kind::Pmix => pmix::Pmix::open(timeout).map(|it| Box::new(it) as _),
    };
    launcher.map_err(|why| refuse(&why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_counts() {
        for (choice, variables, expected) in [
            ("auto", "", Kind::Alone),
            ("none", "ESTAFET_LAUNCHER PMIX_NAMESPACE", Kind::Run),
            ("auto", "PMIX_NAMESPACE SLURM_STEP_NUM_TASKS", Kind::Pmix),
            ("auto", "PMIX_NAMESPACE PMI_FD", Kind::Pmi),
            ("auto", "PMIX_NAMESPACE PMI_FD OMPI_COMM_WORLD_SIZE", Kind::Pmix),
            ("pmix", "PMIX_NAMESPACE PMI_FD", Kind::Pmix),
            ("none", "PMI_FD", Kind::Alone),
        ] {
            let variable = |name: &str| variables.split(' ').any(|set| set == name).then(|| "4".into());
            assert_eq!(kind(choice, variable), expected, "{variables}");
        }
    }
}
