//! Opening the transports that the `btl` parameter allows, and noting why the others are absent.

use std::io;

use estafet_btl::Address;
use estafet_btl_ofi::OfiBtl;
use estafet_btl_verbs::{Absence, VerbsBtl};
use estafet_mca::{Selection, Settings};
use estafet_progress::{Duty, notice};

use super::added::{Added, Addition};
use super::fallback::EXCUSE;
use super::settings::BTL;
use crate::Error;

const LEFT_OUT: &str = "the `btl` parameter leaves it out";

pub struct Opening<'a> {
    settings: &'a Settings,
    selection: Selection,
    pub own: &'a mut Address,
    /// For the service thread.
    pub duties: Vec<Box<dyn Duty>>,
    /// Each transport that is not open, and why.
    pub absences: Vec<(&'static str, String)>,
}

impl<'a> Opening<'a> {
    pub fn new(settings: &'a Settings, own: &'a mut Address) -> Self {
        Self { settings, selection: settings.get(&BTL), own, duties: Vec::new(), absences: Vec::new() }
    }

    fn is_required(&self, name: &str) -> bool {
        self.selection.required().contains(&name)
    }

    fn absent<T>(&mut self, name: &'static str, why: impl ToString) -> Result<Option<T>, Error> {
        self.absences.push((name, why.to_string()));
        Ok(None)
    }

    fn enlist<T>(&mut self, (transport, duty): (T, impl Duty + 'static)) -> T {
        self.duties.push(Box::new(duty));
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
    pub fn with_duty<T, D: Duty + 'static>(
        &mut self,
        name: &'static str,
        open: impl FnOnce(&Settings, &mut Address) -> io::Result<(T, D)>,
    ) -> Result<Option<T>, Error> {
        Ok(self.open(name, open)?.map(|opened| self.enlist(opened)))
    }

    /// The absence of verbs is news only where it makes a rank use TCP.
    pub fn verbs(&mut self) -> Result<Option<Box<VerbsBtl>>, Error> {
        const NAME: &str = estafet_btl_verbs::NAME;
        let is_required = self.is_required(NAME);
        match self.selection.allows(NAME).then(|| VerbsBtl::open(self.settings, self.own)) {
            None => self.absent(NAME, LEFT_OUT),
            Some(Ok(opened)) => Ok(Some(Box::new(self.enlist(opened)))),
            Some(Err(Absence::Unusable(why))) if !is_required || self.selection.allows(estafet_btl_tcp::NAME) => {
                self.own.add_entry(EXCUSE, why.clone().into());
                self.absent(NAME, why)
            }
            Some(Err(Absence::NoDevice(why) | Absence::Unusable(why))) if is_required => {
                Err(Error::Parameter(format!("btl asks for verbs, and {why}")))
            }
            Some(Err(Absence::NoDevice(why) | Absence::Unusable(why))) => self.absent(NAME, why),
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
            self.absences.push((estafet_btl_ofi::NAME, "this host has no EFA, Slingshot or Omni-Path".into()));
        }
        Ok(opened.into_iter().unzip())
    }
}
