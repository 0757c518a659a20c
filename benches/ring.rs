//! The ring alone: what a frame costs on one thread, and its round trip between two.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};
use estafet_btl::Payload;
use estafet_btl_sm::ring::{Piece, Reader, RingMemory, RingSizes, Writer};

const ECHO: u8 = 0;
const STOP: u8 = 1;

fn ring() -> (Writer<RingMemory>, Reader<RingMemory>) {
    estafet_btl_sm::private_ring(RingSizes { narrow: 256 << 10, wide: 256 << 10 }).unwrap()
}

fn send(writer: &mut Writer<RingMemory>, kind: u8, bytes: &[u8]) {
    writer.write(kind, &[0; 12], Payload::Bytes(black_box(bytes))).unwrap();
}

/// Fills `into` from one frame, and returns its kind.
fn receive(reader: &mut Reader<RingMemory>, into: &mut [u8]) -> u8 {
    let mut kind = ECHO;
    let mut filled = 0;
    while filled < into.len() {
        while reader.is_empty() {
            std::hint::spin_loop();
        }
        reader.read(|piece| {
            let bytes = match piece {
                Piece::First(frame) => {
                    kind = frame.kind;
                    frame.payload
                }
                Piece::More(bytes) => bytes,
            };
            into[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
            Some(())
        });
        reader.give_back();
    }
    kind
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("ring");
    for len in [8, 256, 4096, 16384] {
        let (mut out, mut echo_in) = ring();
        let (mut echo_out, mut back) = ring();
        let mut bytes = vec![1; len];
        group.bench_function(BenchmarkId::new("one thread", len), |bencher| {
            bencher.iter(|| {
                send(&mut out, ECHO, &bytes);
                receive(&mut echo_in, &mut bytes)
            });
        });
        let echo = std::thread::spawn(move || {
            let mut bytes = vec![0; len];
            while receive(&mut echo_in, &mut bytes) == ECHO {
                send(&mut echo_out, ECHO, &bytes);
            }
        });
        group.bench_function(BenchmarkId::new("round trip", len), |bencher| {
            bencher.iter(|| {
                send(&mut out, ECHO, &bytes);
                receive(&mut back, &mut bytes)
            });
        });
        send(&mut out, STOP, &bytes);
        echo.join().unwrap();
    }
    group.finish();
    criterion.final_summary();
}
