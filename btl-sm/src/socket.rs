//! Abstract Unix sockets that carry messages and descriptors. Nothing here blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use estafet_btl::{Identity, descriptors};
use estafet_sys::Uninherited;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MOST_DESCRIPTORS: usize = 4;
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS));

fn name(listener: Identity) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("estafet-sm-{listener}").as_bytes())
}

pub fn new() -> Result<OwnedFd> {
    descriptors::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

pub fn listen(me: Identity) -> Result<Uninherited> {
    let socket = Uninherited::from(new()?);
    net::bind(&socket, &name(me)?)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

pub fn accept(listener: &Uninherited) -> Result<OwnedFd> {
    descriptors::open(|| net::accept_with(listener, FLAGS))
}

pub fn connect(socket: &OwnedFd, listener: Identity) -> Result<()> {
    net::connect(socket, &name(listener)?)
}

/// Unlike closing, it works whoever else holds the socket.
pub fn end(socket: &OwnedFd) {
    // It fails only if the socket has ended already.
    let _ = net::shutdown(socket, net::Shutdown::Both);
}

/// Whether `error` will pass: a full backlog, or this user's limit on descriptors in flight.
pub fn is_back_pressure(error: Errno) -> bool {
    matches!(error, Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::INTR)
}

pub fn send(socket: &OwnedFd, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// One message's length, which is zero at the end, and its descriptors, unless we had no room for them.
pub fn receive(socket: &OwnedFd, into: &mut [u8]) -> Result<(usize, Result<Vec<OwnedFd>>)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut descriptors = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = part {
            descriptors.extend(rights.inspect(descriptors::keep_headroom));
        }
    }
    Ok((message.bytes, if message.flags.contains(ReturnFlags::CTRUNC) { Err(Errno::MFILE) } else { Ok(descriptors) }))
}

pub fn has_caller(listener: &Uninherited) -> bool {
    poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
