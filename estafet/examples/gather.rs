//! Collects lines of unknown length in whatever order they come: `estafet run -n 4 target/debug/examples/gather`.

use estafet::{ANY_SOURCE, ANY_TAG};

fn main() -> estafet::Result<()> {
    let world = estafet::init()?;
    let send = world.isend(0, 0, "la".repeat(world.rank() + 1).into_bytes())?;
    if world.rank() == 0 {
        for _ in 0..world.size() {
            let message = world.mprobe(ANY_SOURCE, ANY_TAG)?;
            let mut line = vec![0u8; message.status().len];
            let status = message.recv(&mut line)?;
            println!("rank {} sings {}", status.source, String::from_utf8_lossy(&line));
        }
    }
    send.wait()?;
    world.close()
}
