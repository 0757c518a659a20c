//! Transports that are called through a pointer: those from other crates, and ofi.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;

use estafet_btl::{Address, Frame, PeerId, Sink, Transport};
use estafet_btl_ofi::OfiBtl;
use estafet_endpoint::routes::Routed;
use estafet_mca::{Settings, Spec};

/// A [`Transport`] that a program can add, with `Builder::transport`.
///
/// Two ranks that both have it prefer it to all but shared memory. It is polled by the
/// threads that wait, and by the service thread while the program computes.
pub trait Component: Transport + Send + Sized + 'static {
    /// Its name in the `btl` parameter and in addresses, in lower case.
    const NAME: &'static str;
    /// Its parameters, whose names start with `btl_` and that name.
    const PARAMS: &'static [&'static Spec];

    /// Opens it, and [adds](Address::add_entry) to `own`, under its name, what peers need in order to connect to it.
    fn open(settings: &Settings, own: &mut Address) -> io::Result<Self>;

    /// Whether it is worth connecting to `other`, which has this transport too. Both ends must give the same answer.
    fn reaches(own: &Address, other: &Address) -> bool {
        let _ = (own, other);
        true
    }

    /// What fires while it is [armed](Transport::arm). It is watched edge-triggered.
    fn descriptor(&self) -> BorrowedFd<'_>;
}

/// It is built in, but the provider's own calls through pointers outweigh one more.
impl Component for OfiBtl {
    const NAME: &'static str = estafet_btl_ofi::NAME;
    const PARAMS: &'static [&'static Spec] = estafet_btl_ofi::params::ALL;

    fn open(settings: &Settings, own: &mut Address) -> io::Result<Self> {
        Self::open(settings, own)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor()
    }
}

/// A component that is yet to be opened.
#[derive(Clone, Copy, Debug)]
pub struct Addition {
    pub(crate) name: &'static str,
    pub(crate) params: &'static [&'static Spec],
    pub(super) reaches: fn(&Address, &Address) -> bool,
    pub(super) open: fn(&Settings, &mut Address) -> io::Result<Added>,
}

impl Addition {
    /// That of `T`.
    pub fn of<T: Component>() -> Self {
        let open = |settings: &Settings, own: &mut Address| Ok(Added(Box::new(T::open(settings, own)?)));
        Self { name: T::NAME, params: T::PARAMS, reaches: T::reaches, open }
    }
}

pub(super) trait Erased: Transport + Send {
    fn poll_routed(&mut self, sink: &mut Routed<'_, dyn Sink + '_>) -> bool;
    fn descriptor(&self) -> BorrowedFd<'_>;
}

impl<T: Component> Erased for T {
    fn poll_routed(&mut self, sink: &mut Routed<'_, dyn Sink + '_>) -> bool {
        self.poll(sink)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        Component::descriptor(self)
    }
}

/// An open component. It has its own forms of the two methods that cannot go through a pointer.
pub(super) struct Added(Box<dyn Erased>);

impl Added {
    #[inline(never)]
    pub fn poll(&mut self, Routed { transport, routes, sink }: &mut Routed<'_, impl Sink>) -> bool {
        self.0.poll_routed(&mut Routed { transport: *transport, routes, sink: *sink })
    }

    pub fn take_next<T>(&mut self, _: PeerId, _: u32, _: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        None
    }
}

impl Deref for Added {
    type Target = dyn Erased;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl DerefMut for Added {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.0
    }
}
