//! An adapter, with one protection domain.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use estafet_sys::CloseOnFork;
use estafet_sys::verbs::*;

use super::{Handle, check, text};

const TRANSPORT_IWARP: ibv_transport_type = 1;

/// What a port is like now.
pub type Port = ibv_port_attr;

/// An asynchronous event.
pub enum Event {
    /// The queue pair of this number has failed.
    QueuePair(u32, String),
    /// Nothing on this device works any more.
    Fatal(String),
    /// This port has gone down or has been given other addresses, or with `None` is back.
    Port(u8, Option<String>),
    /// The shared receive queue is running low.
    FewReceives,
    Other,
}

pub struct Device {
    pub(super) api: &'static Verbs,
    pub(super) context: Handle<ibv_context>,
    pub(super) domain: Handle<ibv_pd>,
    pub name: String,
    pub limits: ibv_device_attr,
    pub is_iwarp: bool,
    /// Its directory in sysfs.
    pub directory: PathBuf,
    marks: Vec<CloseOnFork>,
}

impl Device {
    /// Opens those whose name `is_wanted`. Each result has its name.
    pub fn open_all(api: &'static Verbs, is_wanted: impl Fn(&str) -> bool) -> Vec<(String, io::Result<Arc<Self>>)> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, which are good until it is freed, or for as long as they are open.
        unsafe {
            let Ok(list) = Handle::new("ibv_get_device_list", api.ibv_get_device_list(&raw mut count)) else {
                return Vec::new();
            };
            let named =
                (0..count as usize).map(|n| *list.get().add(n)).map(|it| (text(api.ibv_get_device_name(it)), it));
            let opened =
                named.filter(|(name, _)| is_wanted(name)).map(|(name, it)| (name.clone(), Self::open(api, it, name)));
            let opened = opened.collect();
            api.ibv_free_device_list(list.get());
            opened
        }
    }

    /// # Safety
    /// `device` is from a list that has not been freed.
    unsafe fn open(api: &'static Verbs, device: *mut ibv_device, name: String) -> io::Result<Arc<Self>> {
        super::fork::protect_pinned_pages();
        super::fork::keep_mappings_from_children();
        // SAFETY: each call gets what the one before has made.
        unsafe {
            let context = Handle::new("ibv_open_device", api.ibv_open_device(device))?;
            let domain = Handle::new("ibv_alloc_pd", api.ibv_alloc_pd(context.get()))
                .inspect_err(|_| _ = api.ibv_close_device(context.get()))?;
            let descriptors = [(*context.get()).cmd_fd, (*context.get()).async_fd];
            let marks = descriptors.map(|number| CloseOnFork::new(BorrowedFd::borrow_raw(number))).into();
            let directory = text((*device).ibdev_path.as_ptr()).into();
            let is_iwarp = (*device).transport_type == TRANSPORT_IWARP;
            let mut opened =
                Self { api, context, domain, name, limits: Default::default(), is_iwarp, directory, marks };
            check("ibv_query_device", api.ibv_query_device(opened.context.get(), &raw mut opened.limits))?;
            rustix::io::ioctl_fionbio(opened.events(), true)?;
            Ok(Arc::new(opened))
        }
    }

    /// Opens the same adapter once more, with events of its own.
    pub fn reopen(&self) -> io::Result<Arc<Self>> {
        Self::open_all(self.api, |name| name == self.name).pop().ok_or(io::ErrorKind::NotFound)?.1
    }

    /// Ports count from 1.
    pub fn port(&self, number: u8) -> io::Result<Port> {
        let mut port = Port::default();
        // SAFETY: the library fills in the older struct, with which this one begins.
        check("ibv_query_port", unsafe {
            self.api.ibv_query_port(self.context.get(), number, (&raw mut port).cast())
        })?;
        Ok(port)
    }

    /// An entry of a port's GID table, unless it is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: it fills in the union, all of whose bytes are initialised.
        let (result, raw) =
            unsafe { (self.api.ibv_query_gid(self.context.get(), port, index.into(), &raw mut gid), gid.raw) };
        (result == 0 && raw[8..] != [0; 8]).then_some(raw)
    }

    pub fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: it fills in one number.
        let result = unsafe { self.api.ibv_query_pkey(self.context.get(), port, index.into(), &raw mut key) };
        (result == 0).then_some(u16::from_be(key))
    }

    /// Readable while there is an event.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context.get()).async_fd) }
    }

    pub fn next_event(&self) -> Option<Event> {
        let mut event = ibv_async_event::default();
        // SAFETY: the type tells which member of the union is set, and its object lives until the acknowledgement.
        unsafe {
            check("ibv_get_async_event", self.api.ibv_get_async_event(self.context.get(), &raw mut event)).ok()?;
            let what = text(self.api.ibv_event_type_str(event.event_type));
            let taken = match event.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    Event::QueuePair((*event.element.qp).qp_num, what)
                }
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => Event::Fatal(what),
                IBV_EVENT_PORT_ERR | IBV_EVENT_LID_CHANGE => Event::Port(event.element.port_num as u8, Some(what)),
                IBV_EVENT_PORT_ACTIVE => Event::Port(event.element.port_num as u8, None),
                IBV_EVENT_SRQ_LIMIT_REACHED => Event::FewReceives,
                _ => Event::Other,
            };
            self.api.ibv_ack_async_event(&raw mut event);
            Some(taken)
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.marks.clear();
        // SAFETY: all that was made from them has gone, since it held this.
        unsafe {
            self.api.ibv_dealloc_pd(self.domain.get());
            self.api.ibv_close_device(self.context.get());
        }
    }
}
