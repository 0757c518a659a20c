//! News from the launcher. It may come before anybody listens, or while a handler is being registered.

use std::fmt;
#[cfg(not(test))]
use std::sync::Mutex;
use std::sync::PoisonError;

#[cfg(test)]
use loom::sync::Mutex;

/// What a launcher may have to tell.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The debugger, or the user, lets the ranks go on.
    #[doc(hidden)]
    Released,
    /// This rank of this job has ended without leaving in good order.
    Died(String, usize),
}

enum Audience {
    Awaited(Vec<Event>),
    Present(Box<dyn FnMut(Event) + Send>),
}

/// Hands each event to one handler exactly once, in order, however late that handler comes.
///
/// Handing over and registering happen under one lock, so there is no moment at which an event has nowhere to go.
pub struct Events(Mutex<Audience>);

impl Default for Events {
    fn default() -> Self {
        Self(Mutex::new(Audience::Awaited(Vec::new())))
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Events")
    }
}

impl Events {
    /// Tells of `event`, from any thread. It does not wait for Estafet to act on it.
    pub fn post(&self, event: Event) {
        match &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Audience::Awaited(kept) => kept.push(event),
            Audience::Present(handler) => handler(event),
        }
    }

    /// `handler` runs under the lock, perhaps on the launcher's only thread: it must not block, nor call the launcher.
    pub(crate) fn listen(&self, mut handler: impl FnMut(Event) + Send + 'static) {
        let mut audience = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Audience::Awaited(kept) = &mut *audience {
            kept.drain(..).for_each(&mut handler);
        }
        *audience = Audience::Present(Box::new(handler));
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;

    use super::*;

    #[test]
    fn each_event_reaches_a_late_handler_once_and_in_order() {
        loom::model(|| {
            let (events, heard) = (Arc::new(Events::default()), Arc::new(Mutex::new(Vec::new())));
            let deaths = || (0..3).map(|rank| Event::Died("job".into(), rank));
            let posters = [deaths().collect(), vec![Event::Released]].map(|news: Vec<_>| {
                let events = Arc::clone(&events);
                loom::thread::spawn(move || news.into_iter().for_each(|event| events.post(event)))
            });
            let log = Arc::clone(&heard);
            events.listen(move |event| log.lock().unwrap().push(event));
            posters.into_iter().for_each(|poster| poster.join().unwrap());
            let heard = heard.lock().unwrap();
            assert_eq!(heard.len(), 4);
            assert!(heard.iter().filter(|&event| *event != Event::Released).cloned().eq(deaths()));
        });
    }
}
