//! What a report says of collectives and windows.

use estafet_coll::Kind;
use estafet_inspect::{
    Connection, Direction, Heading, LinkState, LockState, MOST_LISTED, Operation, Report, Stage, WindowState,
};
use estafet_osc::{Access, Epoch, LockKind, Window, purpose_of};
use estafet_pml::TagDecoder;

use crate::collectives::kind_of;
use crate::state::State;
use crate::waits::Awaited;

fn heading(communicator: u32, kind: Kind) -> Heading {
    Heading {
        communicator: communicator.into(),
        tag: Some(-1 - kind as i64),
        purpose: Some(kind.name().into()),
        ..Heading::default()
    }
}

/// Names the messages of collectives and windows, and leaves the others to `decode`.
pub fn with_own_tags(decode: TagDecoder) -> TagDecoder {
    Box::new(move |pattern| {
        let (tag, communicator) = (pattern.tag().0, pattern.context().0);
        match (kind_of(tag), purpose_of(tag)) {
            (Some(kind), _) => heading(communicator, kind),
            (_, Some(purpose)) => Heading {
                communicator: Heading::NO_COMMUNICATOR,
                tag: None,
                purpose: Some(purpose.into()),
                ..Heading::default()
            },
            _ => decode(pattern),
        }
    })
}

fn window_state(window: &Window) -> Option<WindowState> {
    let access = match window.epochs.epoch() {
        Epoch::None => None,
        Epoch::Fence => Some("MPI_Win_fence"),
        Epoch::Start => Some("MPI_Win_start"),
        Epoch::LockAll | Epoch::LockAllUnchecked => Some("MPI_Win_lock_all"),
    };
    let epochs = Vec::from_iter(
        access.into_iter().chain(window.epochs.is_exposed().then_some("MPI_Win_post")).map(String::from),
    );
    let lock = |(target, access)| match access {
        Access::Awaiting(kind) | Access::Holding(kind) => Some(LockState {
            target,
            is_exclusive: kind == LockKind::Exclusive,
            is_held: matches!(access, Access::Holding(_)),
        }),
        _ => None,
    };
    let locks = Vec::from_iter(window.epochs.open_targets().filter_map(lock).take(MOST_LISTED));
    (epochs.len() + locks.len() > 0).then(|| WindowState {
        communicator: window.context.into(),
        communicator_name: None,
        epochs,
        locks,
    })
}

/// A wait in shared memory is shown as a receive from each rank that has not arrived.
pub fn add_waits_and_windows<C>(mut report: Report, State { endpoint, osc, waits, .. }: &State<C>) -> Report {
    for wait in waits.iter() {
        let Some((kind, context)) = wait.collective else { continue };
        let (setup, heading) = (heading(context.0, Kind::Setup), heading(context.0, kind));
        report.operations.iter_mut().filter(|it| it.heading == setup).for_each(|it| it.heading = heading.clone());
        let Awaited::Step(step, _) = &wait.awaited else { continue };
        for peer in step.missing().filter_map(|rank| wait.ranks.known_peer(rank)).map(|peer| &endpoint.peers()[peer]) {
            let identity = peer.identity().to_string();
            if report.connections.iter().all(|connection| connection.peer != identity) {
                let (peer, name) = (identity.clone(), peer.name().into());
                report.connections.push(Connection {
                    peer,
                    name,
                    state: LinkState::Idle,
                    transport: None,
                    failure: None,
                });
            }
            report.totals.operations += 1;
            report.operations.push(Operation {
                direction: Direction::Receive,
                peer: Some(identity),
                heading: heading.clone(),
                bytes: 0,
                stage: Stage::Posted,
                age_seconds: report.still_seconds,
            });
        }
    }
    report.windows = osc.windows().filter_map(window_state).take(MOST_LISTED).collect();
    report
}
