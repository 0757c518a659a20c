//! What is read from one socket. Short records are parsed where they lie in the buffer, and long
//! payloads are read straight to their place.

use estafet_btl::{Flow, Frame, PeerId, RegionMut, Registry, RemoteKey, Sink};
use rustix::io::Errno;

use crate::buffers::{Buffer, Buffers};
use crate::socket::Socket;
use crate::wire::{self, ProtocolError, Record};

/// A payload from this size on is worth a read of its own. A shorter frame is delivered only when it is whole.
const LONG: usize = 16 << 10;
/// After a long payload, only this much is read along: the next one is likely to be long too.
const READ_AHEAD: usize = 256;
/// So that no peer starves the others.
const READS_PER_TURN: usize = 8;

const OUTSIDE: ProtocolError = "bytes for memory that is not open to it";

/// The part of the current record that has not been delivered.
#[derive(Clone, Copy, Default)]
enum Rest {
    #[default]
    Nothing,
    Frame(usize),
    /// The key is looked up for every piece: a peer can end its registration in mid-record.
    Put(RemoteKey, usize),
}

/// Why no more will come.
pub enum End {
    Goodbye,
    /// With the error, unless the stream simply ended.
    Stream(Option<Errno>),
    ProtocolError(ProtocolError),
}

/// Where records go.
pub struct Target<'a, S> {
    pub peer: PeerId,
    pub sink: &'a mut S,
    pub registry: &'a Registry,
    /// Frames travel on a link's first rail alone.
    pub is_first: bool,
}

/// What one turn has brought.
#[derive(Default)]
pub struct Counts {
    pub active: bool,
    pub puts: usize,
    pub landings: usize,
}

#[derive(Default)]
pub struct Inbound {
    unread: Buffer,
    rest: Rest,
    /// The kernel may hold more. It says so only once.
    pub readable: bool,
    /// The stream ends after that, and a short read does not show it.
    pub ending: bool,
    /// The sink has left bytes that could be delivered.
    is_deferred: bool,
    after_long: bool,
    pub has_received: bool,
}

impl Inbound {
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.readable || self.is_deferred
    }

    /// Shows `take` the next frame, if all of it has been read.
    #[inline]
    pub fn take_whole<T>(&mut self, take: impl FnOnce(Frame<'_>) -> Option<T>) -> Option<T> {
        matches!(self.rest, Rest::Nothing).then_some(())?;
        let (Record::Frame { kind, header }, len, after) = wire::decode(self.unread.queued()).ok()?? else {
            return None;
        };
        let taken = take(Frame { kind, header, payload: after.get(..len)?, rest: 0 })?;
        self.unread.consume(self.unread.len() - after.len() + len);
        Some(taken)
    }

    /// Delivers a bounded share of what has arrived.
    #[inline]
    pub fn turn(
        &mut self,
        socket: &Socket,
        buffers: &mut Buffers,
        target: &mut Target<'_, impl Sink>,
        counts: &mut Counts,
    ) -> Result<(), End> {
        if self.is_deferred {
            self.is_deferred = !self.deliver(target, counts)?;
        }
        for _ in 0..READS_PER_TURN {
            if self.is_deferred || !self.readable {
                break;
            }
            buffers.acquire(&mut self.unread);
            self.read(socket, target, counts)?;
            self.is_deferred = !self.deliver(target, counts)?;
        }
        self.is_deferred &= !self.unread.is_empty();
        buffers.release(&mut self.unread);
        Ok(())
    }

    /// All that can be delivered has been.
    #[inline]
    fn read(&mut self, socket: &Socket, target: &mut Target<'_, impl Sink>, counts: &mut Counts) -> Result<(), End> {
        // Less than a short record is left, so there is room after this.
        self.unread.compact();
        let landing = match self.rest {
            Rest::Nothing => None,
            Rest::Frame(_) => target.sink.landing(target.peer),
            Rest::Put(at, len) => Some(target.registry.writable(at, len).ok_or(End::ProtocolError(OUTSIDE))?),
        };
        let room = landing.map_or(0, RegionMut::capacity);
        let reads_ahead =
            landing.is_some() || (self.after_long && self.unread.is_empty() && matches!(self.rest, Rest::Nothing));
        let bytes = &mut self.unread.bytes;
        let more = if reads_ahead { READ_AHEAD } else { bytes.capacity() - bytes.len() };
        match if reads_ahead { socket.scatter(landing, bytes, more) } else { socket.read(bytes) } {
            Ok(0) => return Err(End::Stream(None)),
            Ok(len) => {
                self.readable = self.ending || len == room + more;
                self.has_received = true;
                counts.active = true;
                if room > 0 && matches!(self.rest, Rest::Frame(_)) {
                    target.sink.landed(target.peer, len.min(room));
                }
                self.advance(len.min(room), counts);
            }
            Err(Errno::AGAIN) => self.readable = false,
            Err(error) => return Err(End::Stream(Some(error))),
        }
        Ok(())
    }

    /// Counts `len` bytes of the rest as delivered.
    fn advance(&mut self, len: usize, counts: &mut Counts) {
        self.rest = match self.rest {
            Rest::Frame(rest) if len < rest => Rest::Frame(rest - len),
            Rest::Put(at, rest) if len < rest => Rest::Put(at.at(len), rest - len),
            ended => {
                counts.puts += usize::from(matches!(ended, Rest::Put(..)));
                Rest::Nothing
            }
        };
    }

    /// Delivers what has been read. Returns false if the sink wants no more for now.
    #[inline]
    fn deliver(&mut self, target: &mut Target<'_, impl Sink>, counts: &mut Counts) -> Result<bool, End> {
        while !self.unread.is_empty() {
            let flow = if matches!(self.rest, Rest::Nothing) {
                let Some(flow) = self.begin_record(target, counts)? else { break };
                flow
            } else {
                self.continue_record(target, counts)?
            };
            counts.active |= flow != Flow::Leave;
            if flow != Flow::Continue {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `None` if too little of it has been read.
    #[inline(always)]
    fn begin_record(&mut self, target: &mut Target<'_, impl Sink>, counts: &mut Counts) -> Result<Option<Flow>, End> {
        let Some((record, len, after)) = wire::decode(self.unread.queued()).map_err(End::ProtocolError)? else {
            return Ok(None);
        };
        let mut flow = Flow::Continue;
        let mut end = self.unread.len() - after.len();
        match record {
            Record::Frame { .. } if after.len() < len && len < LONG => return Ok(None),
            Record::Frame { kind, header } if target.is_first => {
                let payload = &after[..len.min(after.len())];
                let rest = len - payload.len();
                flow = target.sink.frame(target.peer, Frame { kind, header, payload, rest });
                if flow == Flow::Leave {
                    return Ok(Some(flow));
                }
                end += payload.len();
                self.rest = if rest > 0 { Rest::Frame(rest) } else { Rest::Nothing };
            }
            Record::Put(at) => self.rest = Rest::Put(at, len),
            Record::Landed if !target.is_first => counts.landings += 1,
            Record::Goodbye if target.is_first => return Err(End::Goodbye),
            _ => return Err(End::ProtocolError("a record on the wrong socket")),
        }
        self.unread.consume(end);
        self.after_long = len >= LONG;
        Ok(Some(flow))
    }

    fn continue_record(&mut self, target: &mut Target<'_, impl Sink>, counts: &mut Counts) -> Result<Flow, End> {
        let (Rest::Frame(rest) | Rest::Put(_, rest)) = self.rest else { unreachable!("a record has begun") };
        let piece = &self.unread.queued()[..rest.min(self.unread.len())];
        let flow = if let Rest::Put(at, _) = self.rest {
            target.registry.writable(at, rest).ok_or(End::ProtocolError(OUTSIDE))?.write(0, piece);
            Flow::Continue
        } else {
            target.sink.more(target.peer, piece)
        };
        if flow != Flow::Leave {
            let len = piece.len();
            self.unread.consume(len);
            self.advance(len, counts);
        }
        Ok(flow)
    }
}
