//! Events from the launcher. They may come before there is a handler, or while a handler is being registered.

use std::fmt;
#[cfg(not(test))]
use std::sync::Mutex;
use std::sync::PoisonError;

#[cfg(test)]
use loom::sync::Mutex;

/// What a launcher reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The debugger, or the user, lets the ranks go on.
    #[doc(hidden)]
    Released,
    /// This rank of this job has ended without leaving in good order.
    Died(String, usize),
}

enum Delivery {
    Queued(Vec<Event>),
    Direct(Box<dyn FnMut(Event) + Send>),
}

/// Hands each event to one handler exactly once, in order, however late that handler comes.
///
/// Handing over and registering happen under one lock, so there is no moment at which an event has nowhere to go.
pub struct Events(Mutex<Delivery>);

impl Default for Events {
    fn default() -> Self {
        Self(Mutex::new(Delivery::Queued(Vec::new())))
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Events")
    }
}

impl Events {
    /// Reports `event`, from any thread. It does not wait for Estafet to act on it.
    pub fn post(&self, event: Event) {
        match &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Delivery::Queued(kept) => kept.push(event),
            Delivery::Direct(handler) => handler(event),
        }
    }

    /// `handler` runs under the lock, perhaps on the launcher's only thread: it must not block, nor call the launcher.
    pub(crate) fn listen(&self, mut handler: impl FnMut(Event) + Send + 'static) {
        let mut delivery = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Delivery::Queued(kept) = &mut *delivery {
            kept.drain(..).for_each(&mut handler);
        }
        *delivery = Delivery::Direct(Box::new(handler));
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;

    use super::*;

    #[test]
    fn each_event_reaches_a_late_handler_once_and_in_order() {
        loom::model(|| {
            let events = Arc::new(Events::default());
            let received = Arc::new(Mutex::new(Vec::new()));
            let deaths = || (0..3).map(|rank| Event::Died("job".into(), rank));
            let posters = [deaths().collect(), vec![Event::Released]].map(|batch: Vec<_>| {
                let events = Arc::clone(&events);
                loom::thread::spawn(move || batch.into_iter().for_each(|event| events.post(event)))
            });
            let log = Arc::clone(&received);
            events.listen(move |event| log.lock().unwrap().push(event));
            for poster in posters {
                poster.join().unwrap();
            }
            let received = received.lock().unwrap();
            assert_eq!(received.len(), 4);
            assert!(received.iter().filter(|&event| *event != Event::Released).cloned().eq(deaths()));
        });
    }
}
