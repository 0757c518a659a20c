//! PMI-1, which Hydra and `srun --mpi=pmi2` speak: lines of `key=value` on an inherited socket, one answer to each.

mod connection;
mod mapping;

use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use connection::{Connection, Response};
use rustix::fs::FileType;

use crate::{LONGEST_VALUE, Launcher, Place, inherited};

pub const VARIABLE: &str = "PMI_FD";
/// A value is stored as text, in pieces that fit the 1024-byte lines of some servers with room to spare.
const LONGEST_PIECE: usize = 640;
/// It ends every piece but the last, and is no letter of Base64.
const MORE: char = '.';

pub struct Pmi {
    connection: Mutex<Connection>,
    place: Place,
    piece_len: usize,
    neighbours: Vec<usize>,
}

impl Pmi {
    pub fn inherit(timeout: Duration) -> Result<Self, String> {
        let inherit = || {
            let [socket, rank, size] = [VARIABLE, "PMI_RANK", "PMI_SIZE"].map(inherited::number);
            let socket = inherited::descriptor(socket?, |it| FileType::from_raw_mode(it.st_mode).is_socket());
            Some((Connection::new(socket?), rank?, size?))
        };
        let (connection, rank, size) = inherit().ok_or(
            "PMI_FD, PMI_RANK and PMI_SIZE do not lead to a launcher; whatever starts a rank must leave descriptors open",
        )?;
        let initialized = Self::initialize(connection, rank, size, timeout);
        initialized.map_err(|cause| format!("the PMI launcher did not let this rank in: {cause}; see its output"))
    }

    fn initialize(mut connection: Connection, rank: usize, size: usize, timeout: Duration) -> io::Result<Self> {
        connection.request("init pmi_version=1 pmi_subversion=1", "response_to_init", timeout)?;
        let maxes = connection.request("get_maxes", "maxes", timeout)?;
        // It counts a final NUL.
        let room = maxes.field("vallen_max")?.parse().ok().and_then(|most: usize| most.checked_sub(2));
        let piece_len = room.filter(|&room| room > 0).ok_or_else(|| maxes.malformed())?.min(LONGEST_PIECE);
        let job = connection.request("get_my_kvsname", "my_kvsname", timeout)?.field("kvsname")?.to_owned();
        let mapping =
            connection.request(&format!("get kvsname={job} key=PMI_process_mapping"), "get_result", timeout).ok();
        let neighbours = mapping.and_then(|it| mapping::neighbours(it.field("value").ok()?, rank, size));
        let connection = Mutex::new(connection);
        let place = Place::new(job, rank, size);
        Ok(Self { connection, place, piece_len, neighbours: neighbours.unwrap_or_default() })
    }

    fn request(&self, request: &str, answer: &str, timeout: Duration) -> io::Result<Response> {
        estafet_sys::lock(&self.connection).request(request, answer, timeout)
    }
}

impl Launcher for Pmi {
    fn name(&self) -> &str {
        "the PMI launcher"
    }

    fn place(&self) -> Place {
        self.place.clone()
    }

    fn put(&self, key: &str, value: &[u8], timeout: Duration) -> io::Result<()> {
        let Place { job, rank, .. } = &self.place;
        let text = BASE64.encode(value);
        for (index, start) in (0..text.len()).step_by(self.piece_len).enumerate() {
            let (piece, rest) = text[start..].split_at(self.piece_len.min(text.len() - start));
            let more = if rest.is_empty() { String::new() } else { MORE.into() };
            self.request(
                &format!("put kvsname={job} key={key}-{rank}-{index} value={piece}{more}"),
                "put_result",
                timeout,
            )?;
        }
        Ok(())
    }

    fn fence(&self, timeout: Duration) -> io::Result<()> {
        self.request("barrier_in", "barrier_out", timeout).map(drop)
    }

    fn get(&self, job: &str, rank: usize, key: &str, timeout: Duration) -> io::Result<Vec<u8>> {
        if job != self.place.job {
            return Err(ErrorKind::NotFound.into());
        }
        let mut text = String::new();
        for index in 0.. {
            let answer = self.request(&format!("get kvsname={job} key={key}-{rank}-{index}"), "get_result", timeout)?;
            let value = answer.field("value")?;
            let Some(piece) = value.strip_suffix(MORE) else {
                return BASE64.decode(text + value).map_err(|_| answer.malformed());
            };
            text += piece;
            if piece.is_empty() || text.len() > 2 * LONGEST_VALUE {
                break;
            }
        }
        Err(io::Error::new(ErrorKind::InvalidData, format!("its answer goes on past {LONGEST_VALUE} bytes")))
    }

    fn neighbours(&self) -> Vec<usize> {
        self.neighbours.clone()
    }

    fn leave(&self, timeout: Duration) {
        // This fails only if the launcher has ended.
        let _ = self.request("finalize", "finalize_ack", timeout);
    }
}
