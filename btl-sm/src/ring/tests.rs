//! The real ring under loom, and against a plain queue.
#![expect(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};

use estafet_btl::{Full, MAX_HEADER, Payload};
use estafet_sys::arch::StreamingCopy;
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, AtomicU64};
use loom::sync::mpsc;

use super::format::*;
use super::*;

const SLOTS: usize = 2;
const DATA: usize = SLOTS * BYTES_PER_SLOT;

/// Loom reports any access to a line that is not ordered after the other end's.
struct Model {
    slots: [ModelSlot; SLOTS],
    progress: AtomicU64,
    data: std::cell::UnsafeCell<[u8; DATA]>,
    lines: [UnsafeCell<()>; DATA / LINE],
    weaken: Weaken,
}

struct ModelSlot(AtomicU32, UnsafeCell<[u8; BODY]>);

impl Slot for ModelSlot {
    fn load_control(&self, order: Ordering) -> u32 {
        self.0.load(order)
    }

    fn body(&self) -> &[u8; BODY] {
        // SAFETY: loom runs one thread at a time, and ends the test at a conflict.
        self.1.with(|body| unsafe { &*body })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Weaken {
    Nothing,
    Publishing,
    GivingBack,
}

impl Model {
    fn lines(&self, range: &Range<usize>) -> &[UnsafeCell<()>] {
        &self.lines[range.start / LINE..range.end.div_ceil(LINE)]
    }
}

impl Memory for Rc<Model> {
    fn data_len(&self) -> usize {
        DATA
    }

    fn slots(&self) -> u32 {
        SLOTS as u32
    }

    fn slot(&self, slot: u32) -> &impl Slot {
        &self.slots[slot as usize % SLOTS]
    }

    fn fill_slot(&mut self, slot: u32, order: Ordering, fill: impl FnOnce(&mut [u8; BODY]) -> u32) {
        let ModelSlot(control, body) = &self.slots[slot as usize % SLOTS];
        // SAFETY: loom runs one thread at a time, and ends the test at a conflict.
        let word = body.with_mut(|body| fill(unsafe { &mut *body }));
        control.store(word, if self.weaken == Weaken::Publishing { Relaxed } else { order });
    }

    fn claim(&mut self, slot: u32) {
        // SAFETY: loom runs one thread at a time, and ends the test at a conflict.
        self.slots[slot as usize % SLOTS].1.with_mut(|body| unsafe { (*body)[0] = 0 });
    }

    fn load_progress(&self, order: Ordering) -> u64 {
        self.progress.load(order)
    }

    fn swap_progress(&self, progress: u64, order: Ordering) -> u64 {
        self.progress.swap(progress, if self.weaken == Weaken::GivingBack { Relaxed } else { order })
    }

    fn or_progress(&self, bits: u64, order: Ordering) -> u64 {
        self.progress.fetch_or(bits, order)
    }

    fn data(&self, range: Range<usize>) -> Option<&[u8]> {
        for line in self.lines(&range).iter() {
            line.with(|_| ());
        }
        // SAFETY: loom runs one thread at a time, and ends the test at a conflict.
        unsafe { &*self.data.get() }.get(range)
    }

    fn data_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        for line in self.lines(&range).iter() {
            line.with_mut(|_| ());
        }
        // SAFETY: loom runs one thread at a time, and ends the test at a conflict.
        unsafe { &mut (&mut *self.data.get())[range] }
    }
}

/// More than two laps of frames. A writer without room sleeps until the reader wakes it.
fn model(weaken: Weaken) {
    const LENGTHS: [usize; 5] = [8, 128, 100, 8, 128];
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let memory = Rc::new(Model {
            progress: AtomicU64::new(0),
            slots: std::array::from_fn(|_| ModelSlot(AtomicU32::new(0), UnsafeCell::new([0; BODY]))),
            data: [0; DATA].into(),
            lines: Default::default(),
            weaken,
        });
        let mut writer = Writer::new(Rc::clone(&memory));
        let mut reader = Reader::new(memory);
        let (wake, woken) = mpsc::channel();
        // Its destructor would panic again after a violation.
        let woken = std::mem::ManuallyDrop::new(woken);
        let writing = loom::thread::spawn(move || {
            for (n, len) in (1..).zip(LENGTHS) {
                while writer.write(n, &[n], Payload::Bytes(&vec![n; len])).is_err() {
                    if writer.await_room() {
                        woken.recv().unwrap();
                    }
                }
            }
            woken
        });
        for (n, len) in (1..).zip(LENGTHS) {
            let check = |piece: Piece<'_>| {
                Some(matches!(piece, Piece::First(frame) if (frame.kind, frame.header, frame.payload) == (n, &[n], &vec![n; len])))
            };
            while reader.is_empty() {
                loom::thread::yield_now();
            }
            assert_eq!(reader.read(check), Read::Taken(true));
            if reader.give_back() {
                wake.send(()).unwrap();
            }
        }
        let woken = std::mem::ManuallyDrop::into_inner(writing.join().unwrap());
        while woken.try_recv().is_ok() {}
    });
}

#[test]
fn no_stale_payload_is_seen_and_no_wake_up_lost() {
    model(Weaken::Nothing);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_relaxed_publishing_store_is_caught() {
    model(Weaken::Publishing);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn giving_back_with_a_relaxed_store_is_caught() {
    model(Weaken::GivingBack);
}

fn real_ring(narrow: usize, wide: usize) -> (Writer<RingMemory>, Reader<RingMemory>) {
    crate::private_ring(RingSizes { narrow, wide }).unwrap()
}

#[test]
fn it_behaves_as_a_queue_across_the_wrap_of_its_counters() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (narrow, wide) in [(1 << 10, 1 << 10), (1 << 10, 4 << 10), (64 << 10, 64 << 10), (64 << 10, 256 << 10)] {
        let (mut writer, mut reader) = real_ring(narrow, wide);
        let start =
            Position { slots: 0u32.wrapping_sub(2 * writer.memory().slots()), bytes: 0u32.wrapping_sub(1 << 18) };
        writer.at = start;
        writer.read = start;
        reader.at = start;
        reader.due = start;
        writer.memory().swap_progress(start.to_word(), Relaxed);
        let mut model = VecDeque::new();
        let mut current = Vec::new();
        for step in 0..20_000 {
            if step % 1000 == 0 {
                writer.set_compact(rng.bool());
                reader.set_compact(rng.bool());
            }
            if step == 10_000 {
                let beyond = writer.memory().data(narrow..wide).unwrap();
                assert!(beyond.iter().all(|&byte| byte == 0) && writer.widen() == (narrow < wide));
            }
            if rng.bool() {
                let longest = if rng.bool() { 70 } else { narrow / FRAMES_PER_RING };
                let mut bytes = vec![0; MAX_HEADER + rng.usize(..=longest)];
                let header_len = rng.usize(..=MAX_HEADER);
                rng.fill(&mut bytes);
                let header = &bytes[..header_len];
                let payload = Payload::Bytes(&bytes[MAX_HEADER..]);
                let written = if payload.remaining() > BODY && rng.bool() {
                    writer.write_long(
                        0,
                        header,
                        payload,
                        [Placement::Cached, Placement::Streamed(StreamingCopy::best())][rng.usize(..2)],
                    )
                } else {
                    writer.write(0, header, payload)
                };
                match written {
                    Ok(()) => model.push_back([&bytes[..header_len], &bytes[MAX_HEADER..]].concat()),
                    Err(Full) => assert!(!model.is_empty(), "an empty ring has no room"),
                }
                continue;
            }
            let read = reader.read(|piece| {
                current.extend(match piece {
                    Piece::First(frame) => [frame.header, frame.payload].concat(),
                    Piece::More(bytes) => bytes.to_vec(),
                });
                Some(())
            });
            assert_eq!(read, if model.is_empty() { Read::Empty } else { Read::Taken(()) });
            reader.give_back();
            if reader.rest == 0 {
                assert_eq!(std::mem::take(&mut current), model.pop_front().unwrap_or_default());
            }
        }
    }
}

#[test]
fn exchange_buffers_pass_between_the_ends_and_none_is_lost_or_shared() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut a_writer, mut b_reader) = real_ring(256 << 10, 256 << 10);
    let (mut b_writer, mut a_reader) = real_ring(256 << 10, 256 << 10);
    RingMemory::pair(a_writer.memory_mut(), a_reader.memory_mut());
    RingMemory::pair(b_writer.memory_mut(), b_reader.memory_mut());
    let mut ends = [(a_writer, a_reader, Vec::new()), (b_writer, b_reader, Vec::new())];
    let mut unread = [VecDeque::new(), VecDeque::new()];
    let mut exchanged = 0;
    for step in 0.. {
        let me = rng.usize(..2);
        let (writer, reader, current) = &mut ends[me];
        if step < 20_000 && rng.u8(..4) == 0 {
            let mut bytes = vec![0; rng.usize(100..=BUFFER_LEN)];
            rng.fill(&mut bytes);
            let reused = reader.owned_buffers().last().map(|buffer| buffer.reversed());
            let placement = reused.or(writer.fresh_buffer()).map_or(Placement::Cached, Placement::Exchange);
            if writer.write_long(0, &[], Payload::Bytes(&bytes), placement).is_ok() {
                exchanged += usize::from(reader.owned_buffers().pop().is_some());
                unread[1 - me].push_back(bytes);
            }
        } else if !unread[me].is_empty() {
            let read = reader.read(|piece| {
                let (Piece::First(estafet_btl::Frame { payload: bytes, .. }) | Piece::More(bytes)) = piece;
                current.extend_from_slice(bytes);
                Some(())
            });
            reader.give_back();
            assert!(
                read == Read::Taken(()) && (reader.rest > 0 || unread[me].pop_front() == Some(std::mem::take(current)))
            );
        } else if step >= 20_000 && unread[1 - me].is_empty() {
            break;
        }
    }
    let owned: usize = ends.iter_mut().map(|(_, reader, _)| reader.owned_buffers().len()).sum();
    assert!(owned == usize::from(BUFFERS) && exchanged > 500, "{owned} buffers, {exchanged} reuses");
}

#[test]
fn a_compact_ring_whose_reader_keeps_up_stays_within_a_few_pages() {
    let (mut writer, mut reader) = real_ring(256 << 10, 256 << 10);
    writer.set_compact(true);
    reader.set_compact(true);
    for _ in 0..1000 {
        writer.write(0, &[], Payload::Bytes(&[1; 1000])).unwrap();
        assert_eq!(reader.take_whole(0, |frame| Some(frame.payload == [1; 1000])), Some(true));
        reader.give_back();
    }
    assert!(writer.memory().data(COMPACT_LEN..256 << 10).unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn scribbles_never_lead_outside_the_ring_or_past_a_frames_end() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    let (mut writer, mut reader) = real_ring(1 << 10, 2 << 10);
    for _ in 0..100_000 {
        let slot = reader.at.slots;
        let owed = reader.rest;
        writer.memory.fill_slot(slot, Relaxed, |body| {
            body[MAX_HEADER..].copy_from_slice(
                &(rng.u32(..300) * rng.u32(..2) + ((rng.u32(..20) * rng.u32(..2)) << 24)).to_le_bytes(),
            );
            rng.u32(..) >> rng.u32(..20)
        });
        let read = reader.read(|piece| match piece {
            Piece::First(frame) => Some(owed == 0 && frame.payload.len() + frame.rest <= 256),
            Piece::More(bytes) => Some(bytes.len() <= owed),
        });
        assert_ne!(read, Read::Taken(false));
        refused += usize::from(read == Read::Corrupt);
    }
    assert!(refused > 1000);
}
