//! Non-blocking TCP sockets. None of these calls is a point at which a thread can be cancelled.
#![expect(unsafe_code)]

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;

use estafet_btl::{Failure, RegionMut, descriptors};
use estafet_mca::Settings;
use estafet_sys::Uninherited;
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::params;

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Keepalive counts in whole seconds.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);
/// From Linux 6.15: the longest pause between retransmissions, and between probes of a shut window.
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// What every socket is set to.
#[derive(Clone, Copy)]
pub struct Options {
    send_buffer: usize,
    receive_buffer: usize,
    pub timeout: Duration,
}

impl Options {
    pub fn new(settings: &Settings) -> Self {
        Self {
            send_buffer: settings.get(&params::SNDBUF),
            receive_buffer: settings.get(&params::RCVBUF),
            timeout: settings.get(&params::TIMEOUT).max(SHORTEST_TIMEOUT),
        }
    }

    /// A socket of the family of `address`. Those that a listener accepts inherit its options.
    pub fn open(&self, address: IpAddr) -> Result<OwnedFd> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = descriptors::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        if self.send_buffer > 0 {
            sockopt::set_socket_send_buffer_size(&socket, self.send_buffer)?;
        }
        if self.receive_buffer > 0 {
            sockopt::set_socket_recv_buffer_size(&socket, self.receive_buffer)?;
        }
        // The kernels probe a quiet link, and `keepalive` declares it dead long before they would.
        let interval = Duration::from_secs((self.timeout.as_secs() / 4).clamp(1, 120));
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, interval)?;
        sockopt::set_tcp_keepintvl(&socket, interval)?;
        sockopt::set_tcp_keepcnt(&socket, 127)?;
        set_if_known(&socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, interval.as_millis() as _);
        Ok(socket)
    }

    /// Starts to connect. The socket becomes writable when that has ended.
    pub fn connect(&self, from: Option<IpAddr>, to: SocketAddr) -> Result<Socket> {
        let socket = self.open(to.ip())?;
        if let Some(from) = from {
            // Otherwise each socket would take a port of its own, and a host has only so many.
            set_if_known(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
            net::bind(&socket, &SocketAddr::new(from, 0))?;
        }
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(Socket::new(socket, to)),
            Err(error) => Err(error),
        }
    }
}

/// For options that older kernels lack, and that we can do without.
fn set_if_known(socket: &OwnedFd, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
    // SAFETY: the kernel reads one integer.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size_of_val(&value) as _) };
}

/// What the kernel knows of the other host.
pub struct TcpInfo {
    /// Moves when it shows life. While we retransmit, only progress does that, since a path may drop
    /// long packets alone. Otherwise any segment does, a keepalive too.
    pub count: u64,
    /// A retransmission or a probe is waiting for its answer.
    pub unanswered: bool,
}

/// One connection.
pub struct Socket {
    descriptor: Uninherited,
    pub peer: SocketAddr,
    /// Why the service thread has ended it.
    pub failure: OnceLock<Failure>,
}

impl Socket {
    pub fn new(descriptor: OwnedFd, peer: SocketAddr) -> Self {
        Self { descriptor: descriptor.into(), peer, failure: OnceLock::new() }
    }

    /// Writes the start of `parts`, and returns its length. With `more`, the kernel waits to fill its last segment.
    #[inline]
    pub fn write(&self, parts: &[&[u8]; 3], more: bool) -> Result<usize> {
        let flags = if more { SendFlags::NOSIGNAL | SendFlags::MORE } else { SendFlags::NOSIGNAL };
        retry_on_intr(|| match parts {
            [bytes, [], []] => net::send(self, bytes, flags),
            _ => net::sendmsg(self, &parts.map(IoSlice::new), &mut Default::default(), flags),
        })
    }

    /// Appends to `bytes`, within its capacity. Zero is the end of the stream.
    #[inline]
    pub fn read(&self, bytes: &mut Vec<u8>) -> Result<usize> {
        retry_on_intr(|| net::recv(self, spare_capacity(bytes), RecvFlags::empty())).map(|(len, _)| len)
    }

    /// Fills `landing`, if there is one, and then appends at most `more` to `bytes`. Returns the length of both.
    pub fn scatter(&self, landing: Option<RegionMut>, bytes: &mut Vec<u8>, more: usize) -> Result<usize> {
        let (start, room) = landing.map_or((std::ptr::null_mut(), 0), |region| (region.start(), region.capacity()));
        let spare = &mut bytes.spare_capacity_mut()[..more];
        let parts = [
            libc::iovec { iov_base: start.cast(), iov_len: room },
            libc::iovec { iov_base: spare.as_mut_ptr().cast(), iov_len: more },
        ];
        let len = retry_on_intr(|| {
            // SAFETY: both parts may be written. This is not rustix's call because neither need be initialised.
            let len = unsafe { libc::syscall(libc::SYS_readv, self.as_fd().as_raw_fd(), parts.as_ptr(), 2) };
            usize::try_from(len)
                .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
        })?;
        // SAFETY: the kernel has written that many bytes after the landing, and they are within the capacity.
        unsafe { bytes.set_len(bytes.len() + len.saturating_sub(room)) };
        Ok(len)
    }

    /// Whether the other host has acknowledged all that was written.
    pub fn is_acknowledged(&self) -> bool {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: the kernel writes one integer.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
        unacknowledged == 0
    }

    pub fn info(&self) -> TcpInfo {
        // The start of `struct tcp_info`, through `tcpi_bytes_acked` to `tcpi_segs_in`, which C libraries do not declare.
        let mut info = [0u8; 144];
        let mut len = info.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes.
        unsafe {
            let socket = self.as_fd().as_raw_fd();
            let into = info.as_mut_ptr().cast();
            libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, into, &raw mut len);
        }
        let [_state, _congestion, retransmits, probes, .., a, b, c, d] = info;
        let acknowledged = u64::from_ne_bytes(std::array::from_fn(|at| info[120 + at]));
        let count = if retransmits > 0 { acknowledged } else { u32::from_ne_bytes([a, b, c, d]).into() };
        TcpInfo { count, unanswered: retransmits > 0 || probes > 0 }
    }

    /// What has arrived can still be read, and then the stream ends.
    pub fn end(&self) {
        // It fails only if the connection has ended already.
        let _ = net::shutdown(self, net::Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
