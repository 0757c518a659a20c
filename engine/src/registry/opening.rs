//! Opening the transports that the `btl` parameter allows, and noting why the others are absent.

use std::io;

use estafet_btl::Address;
use estafet_btl_ofi::OfiBtl;
use estafet_btl_verbs::{Unavailable, VerbsBtl};
use estafet_mca::{Selection, Settings};
use estafet_progress::{ServiceTask, notice};

use super::component::{Added, Addition};
use super::fallback::NO_VERBS;
use super::params::BTL;
use crate::api::Error;

const LEFT_OUT: &str = "the `btl` parameter leaves it out";

pub struct Opening<'a> {
    settings: &'a Settings,
    selection: Selection,
    pub own: &'a mut Address,
    /// For the service thread.
    pub tasks: Vec<Box<dyn ServiceTask>>,
    /// Each transport that is not open, and why.
    pub unavailable: Vec<(&'static str, String)>,
}

impl<'a> Opening<'a> {
    pub fn new(settings: &'a Settings, own: &'a mut Address) -> Self {
        Self { settings, selection: settings.get(&BTL), own, tasks: Vec::new(), unavailable: Vec::new() }
    }

    fn is_required(&self, name: &str) -> bool {
        self.selection.required().contains(&name)
    }

    fn absent<T>(&mut self, name: &'static str, why: impl ToString) -> Result<Option<T>, Error> {
        self.unavailable.push((name, why.to_string()));
        Ok(None)
    }

    fn keep_task<T>(&mut self, (transport, task): (T, Box<dyn ServiceTask>)) -> T {
        self.tasks.push(task);
        transport
    }

    /// One that the user has not asked for by name may be missing.
    fn open<T>(
        &mut self,
        name: &'static str,
        open: impl FnOnce(&Settings, &mut Address) -> io::Result<T>,
    ) -> Result<Option<T>, Error> {
        match self.selection.allows(name).then(|| open(self.settings, self.own)) {
            None => self.absent(name, LEFT_OUT),
            Some(Ok(opened)) => Ok(Some(opened)),
            Some(Err(error)) if self.is_required(name) => Err(match error.raw_os_error() {
                Some(_) => Error::System(error),
                None => Error::Parameter(format!("btl asks for {name}, and {error}")),
            }),
            Some(Err(error)) => {
                notice(&self.own.name, format_args!("{name} cannot be used ({error}); btl=^{name} silences this"));
                self.absent(name, error)
            }
        }
    }

    /// The same for one that has work for the service thread.
    pub fn open_with_task<T>(
        &mut self,
        name: &'static str,
        open: impl FnOnce(&Settings, &mut Address) -> io::Result<(T, Box<dyn ServiceTask>)>,
    ) -> Result<Option<T>, Error> {
        Ok(self.open(name, open)?.map(|opened| self.keep_task(opened)))
    }

    /// The absence of verbs is worth a warning only where it makes a rank use TCP.
    pub fn verbs(&mut self) -> Result<Option<Box<VerbsBtl>>, Error> {
        const NAME: &str = estafet_btl_verbs::NAME;
        let is_required = self.is_required(NAME);
        match self
            .selection
            .allows(NAME)
            .then(|| VerbsBtl::open(self.settings, self.own, estafet_bootstrap::local_place()))
        {
            None => self.absent(NAME, LEFT_OUT),
            Some(Ok(opened)) => Ok(Some(Box::new(self.keep_task(opened)))),
            Some(Err(Unavailable::Unusable(why))) if !is_required || self.selection.allows(estafet_btl_tcp::NAME) => {
                self.own.add_entry(NO_VERBS, why.clone().into());
                self.absent(NAME, why)
            }
            Some(Err(Unavailable::NoDevice(why) | Unavailable::Unusable(why))) if is_required => {
                Err(Error::Parameter(format!("btl asks for verbs, and {why}")))
            }
            Some(Err(Unavailable::NoDevice(why) | Unavailable::Unusable(why))) => self.absent(NAME, why),
        }
    }

    /// Those of `additions`, and then ofi, that open.
    pub fn added(&mut self, additions: &[Addition]) -> Result<(Vec<Addition>, Vec<Added>), Error> {
        let wants_ofi = self.is_required(estafet_btl_ofi::NAME) || OfiBtl::has_device();
        let mut opened = Vec::new();
        for &addition in additions.iter().chain(&wants_ofi.then(Addition::of::<OfiBtl>)) {
            opened.extend(self.open(addition.name, addition.open)?.map(|transport| (addition, transport)));
        }
        if !wants_ofi {
            self.unavailable.push((estafet_btl_ofi::NAME, "this host has no EFA, Slingshot or Omni-Path".into()));
        }
        Ok(opened.into_iter().unzip())
    }
}
